"""On NVL72, a job's groups stay within racks wherever they can."""

import pytest

import simulator
from simulator.scenario.resolve.setup import prepare


def job(gpus, ep, **cluster):
    return {
        "model": {"preset": "qwen3-30b-a3b", "layers": 1, "experts": 1152},
        "cluster": {"preset": "gb200-nvl72", "gpus": gpus, **cluster},
        "batch": {"global": gpus, "seq_len": 512},
        "parallel": {"ep": ep},
    }


@pytest.mark.parametrize(
    ("gpus", "ep", "segment"),
    [
        *[(gpus, ep, 64) for gpus in (1088, 1152, 1216) for ep in (1, 8, 64)],
        (72, 8, 72),
        (144, 8, 72),
        (144, 16, 48),
        (1152, 72, 72),
        (76, 1, 40),
    ],
)
def test_a_job_gets_segments_that_hold_whole_groups(gpus, ep, segment):
    setup = prepare(job(gpus, ep))
    assert setup.hardware.described.gpus_per_domain == segment
    assert "ep" not in setup.axes_across_domains


@pytest.mark.parametrize(
    ("ep", "cluster", "spans"),
    [(64, {}, False), (128, {}, True), (64, {"gpus_per_domain": 72}, True)],
)
def test_the_explanation_says_when_groups_span_racks(ep, cluster, spans):
    said = simulator.run(job(128, ep, **cluster)).summary()["explanation"]
    assert ("ep groups span racks" in "".join(said)) == spans
