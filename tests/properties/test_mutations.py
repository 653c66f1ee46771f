"""Whatever is done to a scenario, the answer is a result or a ScenarioError."""

import copy
import json
import math
from contextlib import suppress

import pytest
from helpers import LLAMA, MLA, MOE, ideal, profiled
from hypothesis import given
from hypothesis import strategies as st
from strategies import examples

import simulator
from simulator import units
from simulator.scenario.schema.fields import all_keys
from simulator.scenario.schema.sections import Scenario

H100 = {"preset": "dgx-h100", "gpus_per_node": 2}
STARTS = [
    ideal(profiled(4, parameters="1M", output="1MB", saved="1MB"), 4, 4, pp=2, zero=3),
    ideal(LLAMA, 8, 2, tp=2, pp=2, cluster=H100, training={"framework": "megatron"}),
    ideal(MOE | {"mla": MLA}, 4, 4, ep=2, pp=2, schedule="dualpipe", cluster=H100),
    ideal(LLAMA, 4, cp=2, cluster={"preset": "tpu-v4"}, training={"framework": "pytorch"}),
    ideal(profiled(2, parameters="1M"), 4, cluster=H100)
    | {"faults": [{"kind": "link_down", "nic": 1, "at": "1ms", "until": "9ms"}]},
    ideal(profiled(2, parameters="1M"), 2, cluster={"gpus": 4})
    | {"placement": {"gpus": 2}, "jobs": [{"name": "a"}, {"start": "1ms"}]},
]
KEYS = [
    key.replace("faults.", "faults.0.").replace("jobs.", "jobs.1.") for key in all_keys(Scenario)
]
KEYS = [
    key for key in KEYS if not key.startswith(("reliability.", "jobs.1.model.", "jobs.1.training."))
]
ODD = [
    *(0, 1, 2, 3, 4, 7, 16, -1, 0.5, 1e-30, 1e9, 1e300, 10**400, math.nan, math.inf, True, None),
    *(
        "",
        " ",
        "x",
        "1ms",
        "1ns",
        "1GB",
        "1e15B",
        "1Gb/s",
        "50%",
        "1e999",
        "2x2",
        "1,2",
        "a.csv",
        "/",
        "\0",
    ),
    *("full", "selective", "torus", "ecmp", "fp8", "fp32", "zb-v", "naive", "ulysses", "balanced"),
    *(
        "optimizer",
        "activations",
        "scattered",
        "gpt2",
        "pcie",
        "mi300x",
        "deepspeed",
        "tree",
        "jitter",
    ),
    *([], [0], [1, 1], [[]], ["x", None], {}, {"x": 1}, {1: 2}, {"nodes": []}, b"x", object, {1}),
]


def assert_answers_or_refuses(scenario, overrides=None):
    try:
        figures = simulator.run(scenario, overrides).summary()
    except simulator.ScenarioError as error:
        assert str(error)
    else:
        json.dumps(figures, allow_nan=False)


@examples(400)
@given(
    st.sampled_from(STARTS),
    st.dictionaries(st.sampled_from(KEYS), st.sampled_from(ODD), min_size=1, max_size=2),
)
def test_any_value_at_any_key(start, overrides):
    assert_answers_or_refuses(copy.deepcopy(start), overrides)


@examples(150)
@given(st.sampled_from(STARTS), st.data())
def test_any_damage_to_the_text(tmp_path_factory, start, data):
    text = json.dumps(start, indent=1).replace('"', "")
    for _ in range(data.draw(st.integers(1, 3))):
        at, cut = data.draw(st.integers(0, len(text))), data.draw(st.integers(0, 6))
        text = (
            text[:at]
            + data.draw(st.text("{}[]:,-#&*!|>?%'\"\t\n .0aé", max_size=3))
            + text[at + cut :]
        )
    path = tmp_path_factory.getbasetemp() / "damaged.yaml"
    path.write_text(text, encoding="utf-8")
    assert_answers_or_refuses(path)


@examples(300)
@given(st.text("0123456789_.,eE+- kKMGTibBps/%mhdµ:x²٣", max_size=10))
def test_any_quantity_is_a_finite_number_or_refused(text):
    for parse in (units.seconds, units.size_bytes, units.bytes_per_s, units.amount, units.whole):
        with suppress(simulator.ScenarioError):
            assert math.isfinite(parse(text))


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ({"cluster.gpus": 10**6}, "cluster.gpus"),
        ({"batch.global": 10**9}, "batch.global"),
        ({"steps": 10**9}, "steps"),
        ({"model.layers": 10**6}, "model.layers"),
    ],
)
def test_a_limit_is_refused_by_its_key(overrides, key):
    with pytest.raises(simulator.ScenarioError, match=key):
        simulator.run("classroom-1f1b", overrides)
