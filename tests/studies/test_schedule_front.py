"""The line of `plot_schedules` leaves out searches, but none that could have added a point."""

from simulator.scenario.resolve.setup import prepare
from simulator.simulation.auto.choice import chooser_for
from simulator.simulation.auto.front import front_of


def test_the_line_has_what_auto_finds_at_every_limit():
    setup = prepare("classroom-1f1b", {"parallel.schedule": "auto", "batch.global": 6})
    line, chooser = front_of(setup).searched, chooser_for(setup, setup)
    for limit_bytes in (1e9, 2e9, 3e9, 4e9, 5e9):  # a microbatch saves 1 GB on each rank
        drawn_s = min(each.step_time_s for each in line if each.peak_bytes <= limit_bytes)
        assert drawn_s == chooser.best(limit_bytes)[0].step_time_s
