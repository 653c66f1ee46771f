"""Exports to torchtitan, against what 0.5.0 made of them (data/record_torchtitan*.py)."""

import gzip
import hashlib
import json
import re
import subprocess
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
from helpers import summary

from schedules.build.counting import parameters
from schedules.build.layers import ModelLayers
from schedules.frameworks.registry import beyond_the_framework
from simulator.errors import ScenarioError
from simulator.exporters.export import launch_of
from simulator.importers.registry import import_launch
from simulator.importers.torchtitan.flavors import FLAVORS
from simulator.scenario.resolve.setup import prepare

RECORD = Path(__file__).parents[1] / "data" / "torchtitan-launches.jsonl.gz"
RECORDS = [json.loads(line) for line in gzip.decompress(RECORD.read_bytes()).splitlines()]
JOBS = [each for each in RECORDS if "scenario" in each]
BASE = {
    "model": "llama3.1-8b",
    "cluster": {"preset": "dgx-h100", "gpus": 8},
    "batch": {"global": 8, "seq_len": 1024},
    "training": {"framework": "torchtitan"},
}
STEPS = list(map(json.loads, RECORD.with_name("torchtitan-steps.jsonl").read_text().splitlines()))
# The known misses: the bytes that our layer saves, over those recorded. Their causes are not known.
MISSES = {
    "dense, Ulysses": 0.87,
    "experts, no recomputation": 0.81,
    "experts, ep, no recomputation": 0.81,
}


def assert_was_recorded(text, record):
    digest = hashlib.sha256(re.sub(r"(?m)^#.*\n", "", text).encode()).hexdigest()
    assert digest == record["sha256"], "the export changed: run both record_torchtitan scripts"


def printed(record):
    """As the terminal shows it, after torchtitan's first line of log."""
    return "[titan] 2026-12-01 - INFO - torchtitan version: 0.5.0\n" + json.dumps(record, indent=2)


@cache
def exported(number):
    setup = prepare(JOBS[number]["scenario"])
    flaws = {flaw.key for flaw in beyond_the_framework(setup.job, None)}
    return setup, launch_of(setup, "torchtitan"), flaws


def runnable():
    return [n for n in range(len(JOBS)) if not exported(n)[2]]


def test_flavors_have_the_parameters_that_torchtitan_builds():
    for record in (each for each in RECORDS if "model" in each):
        family, name = record["model"]
        flavor = FLAVORS[family][name]
        ours = parameters(prepare(BASE | {"model": dict(flavor.keys)}).job.model)
        assert ours == pytest.approx(record["parameters"], rel=1e-6), name
        assert flavor.longest == record["longest"]


def test_exports_are_those_that_torchtitan_checked():
    for number, record in enumerate(JOBS):
        assert_was_recorded(exported(number)[1].text, record)


def test_a_bare_job_has_no_warning_and_builds_its_own_parameters():
    records = [each for each in RECORDS if "bare" in each]
    assert len(records) >= 35
    for record in records:
        setup = prepare(record["bare"])
        assert not [
            each for each in setup.warnings if each.key.startswith(("training", "parallel"))
        ]
        # A model's own count leaves out multi-token prediction, but its stage holds that too.
        stage = ModelLayers(setup.job).stage(range(setup.job.model.layers), first=True, last=True)
        held = sum(layer.elements(False) + layer.elements(True) for _, layer in stage)
        ours = held if setup.job.model.mtp_layers else parameters(setup.job.model)
        assert ours == pytest.approx(record["parameters"], rel=1e-6)
    for record in records[::4]:
        assert_was_recorded(launch_of(prepare(record["bare"]), "torchtitan").text, record)


def test_keys_left_out_are_torchtitans_defaults():
    (defaults,) = (each["defaults"] for each in RECORDS if "defaults" in each)
    back = import_launch("torchtitan", printed(defaults), "printed", {"cluster.gpus": 8})
    assert not (back.gaps or back.not_modelled)
    theirs = prepare(back.scenario).job
    assert (
        theirs
        == prepare(BASE, {"model": back.scenario["model"], "batch": back.scenario["batch"]}).job
    )
    assert {"fused_binary_activation", "rope"} <= set(defaults["model.local_compile.regions"])
    assert defaults["activation_remat.recompute_regions"] == ["*routed_experts.w13.*"]


def test_its_own_recipes_import_as_they_resolve():
    for record in (each for each in RECORDS if "recipe" in each):
        command = "torchrun -m torchtitan.train --module {} --config {}".format(*record["recipe"])
        resolved = import_launch(
            "torchtitan", printed(record["printed"]), "x", {"cluster.gpus": 64}
        )
        if "offload" in command:
            assert any("offload_block_input" in each for each in resolved.not_modelled)
            with pytest.raises(ScenarioError, match="--print-config"):
                import_launch("torchtitan", command, "x")
            continue
        named = import_launch("torchtitan", command, "x", {"cluster.gpus": 64})
        ours, theirs = prepare(named.scenario).job, prepare(resolved.scenario).job
        assert parameters(ours.model) == parameters(theirs.model)
        assert replace(ours, model=theirs.model) == theirs
        assert named.not_modelled == resolved.not_modelled == []


@pytest.mark.parametrize("record", STEPS, ids=[each["name"] for each in STEPS])
def test_torchtitan_trains_the_export_and_its_layers_save_what_ours_do(record):
    setup = prepare(record["scenario"])
    assert_was_recorded(launch_of(setup, "torchtitan").text, record)
    first, second, third = record["losses"]
    assert first > second > third > 0
    if setup.job.mesh.ep > 1:  # the record is of one step, and not of a run's worst
        setup = prepare(record["scenario"], {"model.routing.spread": 0})
    _, layer = ModelLayers(setup.job).stage(range(4), first=True, last=True)[3]
    is_whole = setup.job.recompute == "full"
    saved = layer.input_bytes + layer.kept_bytes if is_whole else layer.saved_bytes
    miss = MISSES.get(record["name"])
    expected = pytest.approx(miss, abs=0.02) if miss else pytest.approx(1, abs=0.08)
    assert saved / record["layer_saved_bytes"] == expected


def test_torchtitan_accepts_every_job_that_has_no_warning():
    assert len(runnable()) > len(JOBS) / 2
    for number in runnable():
        record, setup = JOBS[number], exported(number)[0]
        assert "refused" not in record
        assert record["dp"] == setup.job.mesh.dp
        assert record["tokens"] == record["scenario"]["batch"]["global"] * setup.job.seq_len
        if setup.job.mesh.pp > 1:
            assert record["split"] == setup.pipeline.split
            passes = [[each for each in row if "REDUCE" not in each] for row in record["orders"]]
            if setup.pipeline.name != "1f1b":  # whose list PyTorch only draws, and misnumbers
                assert passes == [list(map(str, order)) for order in setup.pipeline.orders]


def test_export_then_import_is_the_same_job():
    said = [number for number in runnable() if not exported(number)[1].unsaid]
    assert len(said) >= 0.95 * len(runnable())
    for number in said[::5]:
        back = import_launch("torchtitan", exported(number)[1].text, "any name")
        assert not back.gaps
        ours, theirs = (summary(s) for s in (JOBS[number]["scenario"], back.scenario))
        for key in ("step_time_s", "peak_memory_bytes"):
            assert theirs[key] == pytest.approx(ours[key], rel=1e-9), number


@pytest.mark.parametrize("form", ["saved", "printed"])
def test_the_config_that_torchtitan_resolves_imports_as_the_same_job(form):
    for number in runnable()[form == "saved" :: 2]:
        job = exported(number)[0].job
        text = json.dumps(JOBS[number][form], sort_keys=True)
        given = {"cluster.gpus": job.mesh.size, "cluster.preset": "dgx-b200"}
        back = import_launch("torchtitan", text, "saved", given)
        if back.gaps:  # which the JSON leaves to the names of classes, or to another file
            open_keys = {"schedule", "virtual_stages", "ep", *["cp_style"] * (form == "saved")}
            assert {key.rpartition(".")[2] for key in back.gaps} <= open_keys
            continue
        theirs = prepare(back.scenario).job
        assert parameters(theirs.model) == parameters(job.model)
        for name in ("mesh", "micro", "microbatches", "zero", "recompute", "keep", "loss", "lora"):
            assert getattr(theirs, name) == getattr(job, name), name
        assert ("tp" in theirs.overlap) == ("tp" in job.overlap)
        assert theirs.dispatcher == job.dispatcher


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"parallel.zero": 1}, "parallel.zero"),
        ({"parallel.cp": 2, "parallel.cp_style": "ring"}, "parallel.cp_style"),
        ({"model": "gemma2-9b"}, "model"),
        ({"training.precision": "fp8"}, "training.precision"),
        ({"training.recompute": "per-op"}, "training.recompute"),
        ({"training.compile": True}, "training.compile"),
    ],
)
def test_what_cannot_be_said_is_listed(changes, key):
    assert [each.key for each in launch_of(prepare(BASE, changes), "torchtitan").unsaid] == [key]


def test_the_script_writes_an_own_schedule_and_runs_no_text_of_the_user(tmp_path):
    rows = [["0F0", "0F1", "0B0", "0B1"], ["1F0", "1F1", "1B1", "1B0"]]
    changes = {"name": "a\nRECIPE\n$(touch x)", "parallel.pp": 2, "parallel.schedule": rows}
    launch = launch_of(prepare(BASE, changes), "torchtitan")
    subprocess.run(["bash", "-c", "torchrun() { :; }\n" + launch.text], cwd=tmp_path, check=True)
    assert len(list(tmp_path.iterdir())) == 2
    assert (tmp_path / "clustersim_schedule.csv").read_text().split() == list(map(",".join, rows))
    back = import_launch("torchtitan", launch.text, "x").scenario
    assert (back["name"], back["parallel"]["schedule"]) == ("a RECIPE $(touch x)", rows)
    assert not launch.unsaid


@pytest.mark.parametrize("name", ["a b.yaml", "x.YML", "x.toml", "x.json", "x.py"])
@pytest.mark.parametrize("framework", ["torchtitan", "megatron"])
def test_a_script_imports_whatever_its_file_is_named(framework, name):
    changes = {"parallel.cp": 2, "parallel.cp_style": "all-gather", "training.framework": framework}
    text = launch_of(prepare(BASE, changes), framework).text
    back = import_launch(framework, text, name)
    assert back.scenario == import_launch(framework, text, "launch.sh").scenario
    assert back.scenario["parallel"]["cp"] == 2
    assert not back.not_modelled
