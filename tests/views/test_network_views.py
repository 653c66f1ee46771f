"""The `collective` and `topology` commands, and the pictures of networks, links and jobs."""

import json

import matplotlib
import pytest
from helpers import GB, GPT, ideal

import simulator

matplotlib.use("agg")
H100S = ("--cluster", "dgx-h100", "--gpus", 16)


@pytest.fixture(autouse=True)
def _closed_figures():
    yield
    from matplotlib import pyplot

    pyplot.close("all")


@pytest.fixture
def command(cli):
    return cli


def test_collective_sweeps_sizes_like_nccl_tests(command):
    status, out, _ = command("collective", "all_reduce", *H100S)
    assert status == 0 and all(word in out for word in ("1 KiB", "16 GiB", "busbw", "→"))
    assert max(map(len, out.splitlines())) <= 80


def test_collective_gives_what_python_gives(command):
    options = "--size", "1GB", "--ranks-per-node", 2, "--algorithm", "ring", "--json"
    _, out, _ = command("collective", "all_reduce", *H100S, *options, "--set", "nics_per_node=4")
    cluster = {"preset": "dgx-h100", "gpus": 16, "nics_per_node": 4}
    timing = simulator.collective("all_reduce", GB, cluster, [0, 1, 8, 9], algorithm="ring")
    assert json.loads(out) == [vars(timing)]


@pytest.mark.parametrize("name", ["saved.graphml", "saved.json"])
def test_a_saved_topology_is_a_cluster(command, name, tmp_path):
    _, described, _ = command("topology", "dgx-h100", "--gpus", 16, "--out", tmp_path / name)
    assert "16 NICs" in described and command("topology", tmp_path / name).out == described
    own, preset = (
        command("collective", "all_to_all", *cluster, "--size", "1GB", "--json").out
        for cluster in (("--cluster", tmp_path / name), H100S)
    )
    assert own == preset


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (("collective", "all_reduce", "--cluster", "dgx-h101", "--gpus", 8), "use one of"),
        (("collective", "all_reduce", "--cluster", "dgx-h100"), "gpus: is missing"),
        (("collective", "all_reduce", "--cluster", "absent.graphml"), "cannot be read"),
        (("collective", "all_reduce", *H100S, "--ranks-per-node", 9), "use 1 to 8"),
        (("collective", "all_reduce", *H100S, "--set", "parallel.tp=2"), "has no effect"),
        (("topology", "two-jobs", "--out", "picture.bmp"), ".png"),
    ],
)
def test_bad_input_is_refused(command, arguments, said):
    status, out, err = command(*arguments)
    assert (status, out) == (2, "") and said in err


def test_topology_draws_a_scenarios_cluster(command, tmp_path):
    _, out, _ = command("topology", "two-jobs", "--out", tmp_path / "new" / "t.png", "--json")
    assert json.loads(out)["nodes"]["leaf"] == 4
    assert (tmp_path / "new" / "t.png").read_bytes().startswith(b"\x89PNG")


def test_a_large_fabric_is_drawn_with_few_boxes():
    ax = simulator.plot_topology({"preset": "dgx-h100", "gpus": 2048})
    rows = [label.get_text() for label in ax.get_yticklabels()]
    assert "2,048 GPUs\n64 a box" in rows and len(ax.patches) <= 32 * len(rows)


@pytest.mark.parametrize(
    ("preset", "gpus"),
    [("ideal", 1), ("mi300x", 8), ("tpu-v4", 1), ("tpu-v4", 64), ("tpu-v5e", 512)],
)
def test_every_kind_of_cluster_can_be_drawn(preset, gpus):
    assert preset in simulator.plot_topology({"preset": preset, "gpus": gpus}).get_title("left")


def test_the_links_picture_shows_each_tiers_busiest_link_by_axis():
    result = simulator.run(ideal(GPT, 16, tp=8, cluster={"preset": "dgx-h100"}))
    ax = result.plot_links()
    assert [text.get_text() for text in ax.get_legend().texts] == [
        "tensor-parallel",
        "data-parallel",
    ]
    longest = max(bar.get_x() + bar.get_width() for bar in ax.patches)
    assert longest == pytest.approx(result.links["utilization"].max())
    link = result.summary()["busiest_link"]
    assert f"busiest is {link['source']} → {link['target']}" in repr(result)


def test_every_job_is_in_the_summary_and_on_the_timeline():
    jobs = [{"name": name, "placement": {"gpus": 2}} for name in ("[red]first", "$second$")]
    result = simulator.run(ideal(GPT, 2, cluster={"gpus": 4}) | {"name": "Both", "jobs": jobs})
    ax = result.plot_timeline()
    rows = " ".join(label.get_text() for label in ax.get_yticklabels())
    assert ax.get_title("left") == "Both" and "alone" in repr(result)
    assert all(job["name"] in rows and job["name"] in repr(result) for job in jobs)
