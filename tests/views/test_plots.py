"""The plots show what was simulated, at any size."""

from collections import Counter
from itertools import pairwise

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot as plt

import simulator
from simulator.ops import collective, compute, recv, send
from simulator.scenario.resolve.setup import prepare
from simulator.simulation.jobs import simulate
from simulator.views.data.chart import chart_of
from simulator.views.data.ranks import MOST_RANKS
from simulator.views.data.series import busiest_links, computing_share, thinned
from simulator.views.data.spans import busy_until, whole_run
from simulator.views.plots.accuracy import plot_accuracy

PLOTS = ("plot_timeline", "plot_utilization", "plot_memory")
SMALL_MODEL = {
    "model": {"preset": "gpt2", "layers": 4},
    "cluster": {"preset": "dgx-a100", "gpus": 16},
    "batch": {"global": 64, "micro": 1, "seq_len": 1024},
    "parallel": {"tp": 2, "pp": 2},
    "training": {"recompute": "full"},
}


@pytest.fixture(autouse=True)
def no_display():
    matplotlib.use("agg")
    yield
    plt.close("all")


def outcome_of(scenario, overrides=None):
    return simulate(prepare(scenario, overrides))


def area_s(row):
    areas = Counter()
    for bar in row.drawing.bars:
        areas[bar.kind] += (bar.end_s - bar.start_s) * (bar.high - bar.low)
    return areas


def captions(row):
    return " ".join(text + box.kind[0] for text, box in row.drawing.captions)


def test_passes_are_numbered_in_the_order_of_the_schedule():
    rows = chart_of(outcome_of("classroom-1f1b", {"batch.global": 5})).rows
    assert [row.title for row in rows] == [f"rank {rank}" for rank in range(4)]
    assert captions(rows[0]) == "0f 1f 2f 3f 0b 4f 1b 2b 3b 4b"
    assert captions(rows[3]) == "0f 0b 1f 1b 2f 2b 3f 3b 4f 4b"
    assert rows[3].drawing.bars[0][:2] == pytest.approx((0.003, 0.004))


def test_chunks_differ_in_shade():
    for row in chart_of(outcome_of("classroom-interleaved")).rows:
        assert Counter(bar.shade for bar in row.drawing.bars) == {0: 16, 1: 16}


def test_split_and_paired_passes_keep_their_own_microbatches():
    outcome = outcome_of("classroom-gpipe", {"parallel.schedule": "dualpipe"})
    for row, order in zip(chart_of(outcome).rows, outcome.setup.pipeline.orders, strict=True):
        passes = [action for step in order for action in step.actions]
        assert captions(row) == " ".join(f"{a.microbatch}{a.kind.lower()}" for a in passes)
        assert len(row.drawing.pairs) == len(passes) - len(order) > 0


def test_a_transfer_is_drawn_only_while_in_flight():
    slow = {"model.profile.output": "1MB", "cluster.nic_bandwidth": "2GB/s"}
    rows = chart_of(outcome_of("classroom-gpipe", slow), [1]).rows
    assert [row.stream for row in rows] == ["compute", "pp receive", "pp send"]
    # Its first receive is posted at the start, and waits for rank 0's forward.
    assert rows[1].drawing.bars[0][:3] == (pytest.approx(0.001), pytest.approx(0.0015), "pp")
    assert len(rows[1].drawing.bars) == len(rows[2].drawing.bars) == 16


def test_coloured_area_is_time_at_every_level_of_detail():
    outcome = outcome_of(SMALL_MODEL)
    time_s, counts = outcome.breakdown_s(outcome.figures(0)), []
    for pixels in (1e6, 600, 60):
        row = chart_of(outcome, [0], pixels=pixels).rows[0]
        area = area_s(row)
        assert area["forward"] + area["backward"] == pytest.approx(time_s["compute"])
        assert area["recompute"] == pytest.approx(time_s["recompute"])
        assert area["optimizer"] == pytest.approx(time_s["optimizer"])
        counts.append(len(row.drawing.bars))
    assert counts[0] > counts[1] > counts[2]


def test_passes_too_many_to_tell_apart_are_pooled_without_stripes():
    chart = chart_of(outcome_of("classroom-1f1b", {"batch.global": 200}))
    assert chart.pooled
    for row in chart.rows:
        steady = [bar for bar in row.drawing.bars if 0.1 < bar.start_s < 0.5]
        # A forward takes 1 ms and a backward 2 ms.
        bands = {(bar.kind, round(bar.low, 6), round(bar.high, 6)) for bar in steady}
        assert bands == {("forward", 0, 0.333333), ("backward", 0.333333, 1)}
        assert area_s(row) == pytest.approx({"forward": 0.2, "backward": 0.4})


def test_a_pooled_pipeline_zooms_in_on_its_fill_and_its_drain():
    result = simulator.run("classroom-1f1b", {"batch.global": 97})
    whole, fill, drain = result.plot_timeline().figure.axes
    assert whole.get_xlabel() == "A step takes 300 ms: 97% computing, 3% bubble."
    assert fill.get_xlim()[0] == 0 and drain.get_xlim()[1] == pytest.approx(0.3)
    assert drawn_path(fill)[:3] == [(0, 1, "rank 0"), (1, 2, "rank 1"), (2, 3, "rank 2")]
    assert "96" in {each.get_text() for each in drain.texts}
    assert len(result.plot_timeline(time_s=(0, 0.3)).figure.axes) == 1
    assert len(simulator.run("classroom-1f1b").plot_timeline().figure.axes) == 1


def test_a_large_job_shows_a_few_ranks_and_says_so():
    large = {"model.layers": 32, "parallel.pp": 32, "cluster.gpus": 256, "batch.global": 256}
    chart = chart_of(outcome_of("classroom-1f1b", large))
    titles = [row.title for row in chart.rows if row.stream == "compute"]
    assert len(titles) == MOST_RANKS
    assert (titles[0], titles[-1]) == ("rank 0 · pp rank 0", "rank 248 · pp rank 31")
    assert "16 of 256 ranks" in " ".join(chart.notes)


def test_zooming_cuts_the_bars():
    (row,) = chart_of(outcome_of("classroom-gpipe"), [0], (0.0025, 0.005)).rows
    assert captions(row) == "2f 3f 4f"
    assert area_s(row)["forward"] == pytest.approx(0.0025)


def test_overlapping_spans_count_once():
    busy = busy_until(np.array([4.0, 0, 1]), np.array([5.0, 3, 2]), np.arange(7.0))
    assert busy.tolist() == [0, 1, 2, 3, 3, 4, 4]


def test_utilization_follows_the_pipeline_and_the_links():
    share = computing_share(outcome_of("classroom-gpipe"), np.linspace(0, 0.033, 34))
    assert share[:5] == pytest.approx([0.25, 0.5, 0.75, 1, 1])
    assert share.mean() == pytest.approx(8 / 11)
    # DDP sends nothing in the forward, and at full rate after the last backward.
    tiers = busiest_links(outcome_of("classroom-ddp"), np.array([0, 0.012, 0.036, 0.039]))
    assert tiers["nic"][[0, 2]] == pytest.approx([0, 1])


def test_thinning_keeps_the_peak():
    outcome = outcome_of(SMALL_MODEL)
    curve = outcome.memory(0)
    times_s, held = thinned(curve, whole_run(outcome), 10)
    assert len(times_s) < 50 < len(curve.time_ns)
    assert held.sum(axis=1).max() == sum(curve.peak)


def test_memory_shows_the_peak_and_the_limit():
    ax = simulator.run("classroom-gpipe", {"cluster.gpu.memory": "5GB"}).plot_memory()
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert labels == ["usable, 5.0 GB", "peak, 8.0 GB", "activations"]
    assert "3.0 GB over" in ax.texts[0].get_text()


def test_shared_axes_hold_the_larger_plot():
    _, (first, second) = plt.subplots(2, sharex=True, sharey=True)
    simulator.run("classroom-gpipe").plot_memory(first)
    simulator.run("classroom-gpipe", {"batch.global": 4}).plot_memory(second)
    assert first.get_xlim() == pytest.approx((0, 0.033)) and first.get_ylim()[1] > 8e9


@pytest.mark.parametrize("plot", PLOTS)
def test_a_plot_uses_the_given_axes_and_leaves_settings_alone(plot):
    result = simulator.run("classroom-fsdp", {"name": r"$5 of \nonsense{ for $"})
    before = dict(matplotlib.rcParams)
    figure, ax = plt.subplots()
    assert getattr(result, plot)(ax, time_s=(0.01, 0.02)) is ax
    figure.canvas.draw()  # would fail if the name were read as mathematics
    assert ax.get_xlim() == (0.01, 0.02)
    assert ax.get_title("left").startswith("$5 of")
    assert plt.get_fignums() == [figure.number] and dict(matplotlib.rcParams) == before


@pytest.mark.parametrize("plot", PLOTS)
def test_replays_and_empty_spans_can_be_drawn(plot):
    odd = r"$\nonsense{$"
    programs = [
        [compute("1ms", name=odd), send("1MB", to=1), collective("all_reduce", "1MB", stream=odd)],
        [recv(0), collective("all_reduce", "1MB")],
    ]
    cluster = {"preset": "ideal", "gpus": 2, "nic_bandwidth": "1GB/s"}
    result, idle = (
        simulator.replay(programs, cluster),
        simulator.replay([[compute(0)], []], cluster),
    )
    for each, window in ((result, None), (result, (5, 6)), (idle, None)):
        getattr(each, plot)(time_s=window).figure.canvas.draw()


def drawn_path(ax):
    """Each leg as (start in ms, end in ms, the title of its row)."""
    rows = dict(zip(ax.get_yticks(), (label.get_text() for label in ax.get_yticklabels())))
    lines = [each for each in ax.collections if each.get_gid() == "critical path"]
    return [
        (round(1e3 * start_s, 6), round(1e3 * end_s, 6), rows[min(rows, key=lambda r: abs(r - y))])
        for line in lines
        for (start_s, y), (end_s, _) in line.get_segments()
    ]


def test_the_critical_path_runs_down_the_stages_and_back():
    result = simulator.run("classroom-1f1b")
    ends_ms, ranks = (0, 1, 2, 3, 27, 29, 31, 33), (0, 1, 2, 3, 2, 1, 0)
    legs = [(*span, f"rank {rank}") for span, rank in zip(pairwise(ends_ms), ranks)]
    assert drawn_path(result.plot_timeline()) == legs
    assert drawn_path(result.plot_timeline(ranks=[3], time_s=(0, 0.01))) == [(3, 10, "rank 3")]
    assert drawn_path(result.plot_timeline(critical_path=False)) == []


def test_the_critical_path_is_drawn_on_a_rank_that_stands_in():
    ax = simulator.run("classroom-ddp").plot_timeline(ranks=[2])
    assert drawn_path(ax) == [(0, 36, "rank 2"), (36, 39, "dp")]


def test_utilization_and_links_zoom():
    # Rank 3 idles for the first 3 ms, and rank 0 not at all.
    ax = simulator.run("classroom-gpipe").plot_utilization(ranks=[0, 3], time_s=(0, 0.006))
    assert "The 2 ranks compute 75% of the time" in ax.texts[0].get_text()
    # The last all-reduce fills the links from 36 ms to 39 ms.
    ax = simulator.run("classroom-ddp").plot_links(time_s=(0.035, 0.039))
    assert max(bar.get_width() for bar in ax.patches) == pytest.approx(0.75)


def test_no_two_families_look_alike_in_the_plot_of_accuracy():
    names = [f"family {n}" for n in range(40)]
    runs = [{"family": n, "error": 0, "step_time_s": 1, "measured_step_time_s": 1} for n in names]
    ax = plot_accuracy({"runs": runs, "families": {n: {"median_error": 0} for n in names}})
    assert len({(line.get_color(), line.get_marker()) for line in ax.lines[1:]}) == len(names)
