"""Pictures and reports name what happened, and nothing that did not."""

import io
import re
import warnings
from dataclasses import replace

import matplotlib
import pytest
from helpers import ideal, profiled
from matplotlib import pyplot as plt
from matplotlib.font_manager import fontManager
from matplotlib.text import Text

import simulator
from simulator.ops import collective, compute
from simulator.scenario.resolve.setup import prepare
from simulator.simulation.jobs import simulate
from simulator.views.data.chart import chart_of
from simulator.views.data.facts import facts_of
from simulator.views.data.ranks import faulty_ranks
from simulator.views.plots import fonts

STRAGGLER = {"kind": "straggler", "rank": 1, "slowdown": 1.5}


@pytest.fixture(autouse=True)
def no_display():
    matplotlib.use("agg")
    yield
    plt.close("all")


def texts(ax):
    return " ".join(text.get_text() for text in ax.findobj(Text))


def draw_without_warnings(ax):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        ax.figure.savefig(io.BytesIO(), format="raw", dpi=20)


def test_a_refused_run_keeps_its_place_in_a_comparisons_timeline_and_says_why():
    runs = simulator.compare("classroom-interleaved", {"batch.global": [6, 8]})
    (ran,) = runs.plot_timeline()
    refused = ran.figure.axes[0]
    assert refused.get_title("left") == "global 6: refused"
    assert runs.table["reason"][0][:40] in texts(refused)
    assert "a step" in ran.get_title("left")


@pytest.mark.parametrize(
    "fault",
    [
        STRAGGLER | {"at": "10s"},
        STRAGGLER | {"slowdown": 1},
        {"kind": "gpu_down", "rank": 1, "at": "10s"},
        {"kind": "slow_link", "nic": 1, "bandwidth": "100%"},
        {"kind": "link_down", "nic": 1, "at": "10s"},
    ],
)
def test_a_fault_that_never_strikes_marks_nothing(fault):
    keys = {"faults": [fault], "cluster.nic_bandwidth": "1GB/s"}
    outcome = simulate(prepare("classroom-1f1b", keys))
    assert faulty_ranks(outcome) == []
    assert facts_of(outcome).faults == "none strikes"
    assert "fault" not in " ".join(facts_of(outcome).summary["explanation"])
    both = simulate(prepare("classroom-1f1b", keys | {"faults": [fault, STRAGGLER | {"rank": 2}]}))
    assert faulty_ranks(both) == [2]


def test_the_cards_name_the_fault_and_the_largest_losses(tmp_path):
    # Recomputation is 1 ms in every 4 that a rank computes, and the bubble about a tenth.
    job = ideal(profiled(2), 2, 16, pp=2, training={"recompute": "full"})
    keys = {"faults": [STRAGGLER | {"until": "20ms"}]}
    losses = facts_of(simulate(prepare(job, keys))).losses
    assert [loss.key for loss in losses] == ["recompute", "bubble"]
    simulator.run(job, keys).write_report(tmp_path / "report.html")
    cards = re.findall(r'class="card">.*', (tmp_path / "report.html").read_text("utf-8"))
    assert any("Recompute" in card for card in cards)
    assert any("Faults" in card and "rank 1 slowed by 1.5×" in card for card in cards)


def test_a_pipeline_rank_is_never_called_a_stage():
    job = ideal(profiled(8), 16, 32, pp=4, schedule="interleaved")
    chart = chart_of(simulate(prepare(job)))
    assert chart.rows[-1].rank == 12
    assert "rank 12 · pp rank 3" in [row.title for row in chart.rows]
    assert "4 stages" not in " ".join(chart.notes)


def test_experts_traffic_is_called_an_all_to_all_even_when_it_is_hidden():
    job = {
        "model": {"preset": "mixtral-8x7b", "layers": 1},
        "cluster": {"preset": "ideal", "gpus": 2, "gpu": {"flops": 1e14}},
        "batch": {"global": 2, "seq_len": 128},
        "parallel": {"ep": 2},
    }
    assert "ep: all-to-all" in repr(simulator.run(job))


@pytest.fixture
def installed(monkeypatch):
    """Makes these of matplotlib's own fonts the only ones that are installed."""

    def install(*names):
        chosen = [replace(font) for font in fontManager.ttflist if font.name in names]
        monkeypatch.setattr(fonts, "_installed", lambda: chosen)
        fonts._font_with.cache_clear()

    yield install
    fonts._font_with.cache_clear()


def test_a_name_that_no_font_has_is_kept_and_draws_no_warning(installed):
    installed()
    result = simulator.run("classroom-1f1b", {"name": "モデル Ω"})
    for ax in (result.plot_timeline(), result.plot_utilization(), result.plot_memory()):
        assert ax.get_title("left").startswith("モデル Ω")
        draw_without_warnings(ax)
    ops = [compute("1ms", name="テスト"), collective("all_reduce", "1MB", stream="サイド")]
    cluster = {"preset": "ideal", "gpus": 2, "nic_bandwidth": "1GB/s"}
    ax = simulator.replay([ops, ops], cluster).plot_timeline()
    draw_without_warnings(ax)
    assert "テスト" in texts(ax) and "サイド" in texts(ax)


def test_a_name_is_kept_where_an_installed_font_has_its_letters(installed):
    installed("STIXGeneral")  # it has this one kana, which the default font lacks
    ax = simulator.run("classroom-1f1b", {"name": "の"}).plot_timeline()
    (title,) = (text for text in ax.findobj(Text) if text.get_text() == "の")
    assert "STIXGeneral" in title.get_fontfamily()
    draw_without_warnings(ax)
