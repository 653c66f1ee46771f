"""The zoomed timeline of `clustersim run`, and `clustersim export`."""

import pytest
from helpers import MOE, ideal
from matplotlib import pyplot as plt

import simulator
from simulator.cli import main, outputs
from simulator.cli.zoom import zoom_of
from simulator.views.data.chart import chart_of
from simulator.views.data.detail import detail_ranks, detail_window


@pytest.fixture
def cli(capsys, monkeypatch):
    monkeypatch.setattr(outputs, "WRITERS", {})

    def call(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return ended.value.code, *capsys.readouterr()

    return call


def test_the_detail_shows_all_to_alls_beside_the_other_microbatchs_compute():
    cluster = {"nic_bandwidth": "2TB/s"}
    scenario = ideal(MOE | {"layers": 16}, 8, 16, cluster=cluster, pp=4, ep=2, schedule="dualpipe")
    outcome = simulator.run(scenario)._outcome
    ranks = detail_ranks(outcome)
    chart = chart_of(outcome, ranks[:1], detail_window(outcome, ranks), pixels=15_000)
    rows = {row.stream: row.drawing.captions for row in chart.rows}
    hidden = {
        text.split()[0]
        for text, box in rows["ep"]
        for microbatch, work in rows["compute"]
        if work.start_s < box.end_s and box.start_s < work.end_s and text.split()[1] != microbatch
    }
    assert {"D", "C"} <= hidden


def test_a_detail_is_written_if_dense_or_asked_for_and_a_stale_one_goes(cli, tmp_path):
    for options in (["--set", "batch.global=200"], ["--ranks", "0,2-3"], ["--time", "1ms:5ms"]):
        assert cli("run", "classroom-1f1b", "--out", tmp_path, *options)[0] == 0
        assert (tmp_path / outputs.DETAIL).read_bytes().startswith(b"\x89PNG")
        cli("run", "classroom-1f1b", "--out", tmp_path)
        assert not (tmp_path / outputs.DETAIL).exists()


def test_ranks_and_times_are_read():
    assert zoom_of("0, 2-3", "5ms:1", 4) == ((0, 2, 3), (0.005, 1))
    ax = simulator.run("classroom-1f1b").plot_timeline(time_s=("1ms", "5ms"))
    assert ax.get_xlim() == (0.001, 0.005)
    plt.close(ax.figure)


@pytest.mark.parametrize(
    "option", ["--ranks=4", "--ranks=3-1", "--ranks=a", "--time=1ms", "--time=1s:2s", "--time=a:b"]
)
def test_a_bad_zoom_is_refused(cli, tmp_path, option):
    status, _, err = cli("run", "classroom-1f1b", "--out", tmp_path, option)
    assert status == 2 and err.startswith(option.partition("=")[0]) and "fix:" in err


def test_a_zoom_needs_a_folder(cli):
    assert "add --out" in cli("run", "classroom-1f1b", "--ranks", "0")[2]


def test_export_prints_the_schedule_or_says_why_not(cli):
    expected = simulator.run("classroom-interleaved").schedule_csv()
    assert cli("export", "classroom-interleaved") == (0, expected, "")
    status, out, err = cli("export", "classroom-1f1b", "--set", "parallel.schedule=dualpipe")
    assert (status, out) == (2, "") and "dualpipe-v" in err
