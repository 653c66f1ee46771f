"""Racks under failures, against exact formulas."""

from math import exp

import pytest
from helpers import profiled

import simulator

MTBF, REPAIR, DOWN = 20_000, 5_000, 600


def goodput(gpus, domain, failures, preset="gb200-nvl72", **recovery):
    return simulator.goodput(
        {
            "model": profiled(1, forward=1, backward_input=1, backward_weight=1, parameters="1M"),
            "cluster": {"preset": preset, "gpus": gpus, "gpus_per_domain": domain},
            "batch": {"global": gpus},
            "reliability": {
                "duration": "60d",
                "failures": failures,
                "checkpoint": {"interval": 1000, "save": 60, "load": 0},
                "recovery": {"detect": DOWN, "restart": 0} | recovery,
                "trials": 8,
            },
        }
    )


def exact(down):
    """Daly (2006), with `down` seconds lost at each failure."""
    return pytest.approx(1000 / ((MTBF + down) * (exp(1060 / MTBF) - 1)), abs=0.012)


@pytest.mark.parametrize(
    ("domain", "kind", "spares", "down"),
    [
        (72, "node", 0, REPAIR),  # a full rack waits for its tray
        (72, "node", 17, REPAIR),  # nodes elsewhere are of no use
        (72, "node", 72, DOWN),  # but whole racks are
        (64, "node", 0, DOWN),  # and so are the rack's own two trays
        (64, "rack", 0, REPAIR),  # which fail with it
        (64, "rack", 64, DOWN),
    ],
)
def test_a_failure_waits_for_its_repair_unless_the_rack_or_a_spare_rack_has_room(
    domain, kind, spares, down
):
    count = {"node": 2 * domain // 4, "rack": 2}[kind]
    run = goodput(2 * domain, domain, {f"{kind}_mtbf": MTBF * count}, spares=spares, repair=REPAIR)
    found = run.summary()
    assert found["job_mtbf_s"] == pytest.approx(MTBF)
    assert found["goodput"] == exact(down)
    assert any("whole rack" in each for each in found["warnings"]) == (spares == 17)


def test_a_rack_survives_as_many_failures_as_it_has_spare_trays():
    run = goodput(64, 64, {"node_mtbf": 16 * MTBF}, spares=0, repair="100d")
    assert set(run.trials["interruptions"]) == {3}
    assert "16 nodes used and 2 spare" in repr(run)


def test_larger_domains_fail_more_often_by_an_assumed_rate_and_plain_nodes_have_none():
    trays, racks, large = (goodput(576, domain, "llama3").summary() for domain in (4, 72, 576))
    per_tray = 35 / 1024 / (54 * 86400)
    for found, switch_trays in ((racks, 8 * 9), (large, 3 * 8 * 9)):
        added = 1 / found["job_mtbf_s"] - 1 / trays["job_mtbf_s"]
        assert added == pytest.approx(switch_trays * per_tray)
        assert "reliability.failures.rack_mtbf" in found["assumed"]
    assert "rack" not in trays["interruptions_by_cause"]
    plain = goodput(16, None, {"rack_mtbf": "1d"}, preset="dgx-h100").summary()
    assert "the job has no racks" in plain["warnings"][0]
