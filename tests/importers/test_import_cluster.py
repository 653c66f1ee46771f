"""`import cluster`, on small fabrics whose figures can be worked out by hand."""

import json
from itertools import permutations

import pytest

import simulator
from simulator import ScenarioError
from simulator.importers.cluster.hostlists import expand

NDR = 50e9
TREE = """\
# Two racks
switchname=s0 NODES=n[08-09] LinkSpeed=900  # the first
SwitchName=s1 \\
    Nodes=n10,n[12]
SwitchName=top Switches=s[0-1]"""
TREE_YAML = """\
---
- topology: spare
  cluster_default: false
  flat: true
- topology: main
  cluster_default: true
  tree:
    switches:
      - switch: top
        children: s[0-1]
      - switch: s0
        nodes: n[08-09]
      - switch: s1
        nodes: n10,n12
"""


def rail_cables():
    """Four hosts with a NIC on each of two leaves, and two cables from each leaf to a spine."""
    cables = [
        (f"n{host} HCA-{rail + 1}", 1, f"leaf{rail}", host, "4xNDR")
        for host in (1, 2, 3, 10)
        for rail in (0, 1)
    ]
    return cables + [
        (f"leaf{rail}", 20 + n, "spine0", 2 * rail + n + 1, "4xNDR")
        for rail in (0, 1)
        for n in (0, 1)
    ]


def ibnetdiscover(cables, ports_report=False):
    """Either form of the output. What follows a ~ tells adapters of one description apart."""
    nodes = {}
    for a, a_port, b, b_port, speed in cables:
        nodes.setdefault(a, []).append((a_port, b, b_port, speed))
        nodes.setdefault(b, []).append((b_port, a, a_port, speed))
    guid = {name: f"{0xABC000 + number:016x}" for number, name in enumerate(nodes)}
    switch = {name: name.startswith(("leaf", "spine")) for name in nodes}
    text = {n: f"MF0;{n}:MQM9700/U1" if switch[n] else n.partition("~")[0] for n in nodes}
    quoted = {n: f'"{"S" if switch[n] else "H"}-{guid[n]}"' for n in nodes}

    def end(name, port):
        return f"{'SW' if switch[name] else 'CA'}   7 {port:2} 0x{guid[name]}"

    lines = ["#", "# Topology file: generated today", "#"]
    for name, ports in nodes.items():
        if ports_report:
            lines += [
                f"{end(name, p)} {s[:2]} {s[2:]} - {end(far, q)} ( '{text[name]}' - '{text[far]}' )"
                for p, far, q, s in ports
            ]
            lines += [f"{end(name, 63)} 4x ???      '{text[name]}'"] * switch[name]
            continue
        kind = "Switch\t65" if switch[name] else "Ca\t1"
        lines += ["", "vendid=0x2c9", f'{kind} {quoted[name]}\t\t# "{text[name]}"']
        for port, far, far_port, speed in ports:
            own, lid = ("", "") if switch[name] else (f"({guid[name]}) ", "lid 3 lmc 0 ")
            peer = f"{quoted[far]}[{far_port}]" + f"({guid[far]}) " * (not switch[far])
            lines.append(f'[{port}]{own}\t{peer}\t\t# {lid}"{text[far]}" lid 9 {speed}')
    return "\n".join(lines) + "\n"


def matrix(gpus, between, nics=()):
    """The output of nvidia-smi. `nics` has each NIC's connection to every GPU."""
    names = [f"GPU{n}" for n in range(gpus)] + [f"NIC{n}" for n in range(len(nics))]

    def cell(a, b):
        a, b = sorted((a, b))
        if a == b:
            return " X "
        return between(a, b) if b < gpus else nics[b - gpus].split()[a] if a < gpus else "SYS"

    lines = ["\t\x1b[4m" + "\t".join(names) + "\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m"]
    for a, name in enumerate(names):
        cells = [cell(a, b) for b in range(len(names))] + ["0-7,16-23", "0", "N/A"] * (a < gpus)
        lines.append(name + "\t\t" + "  \t".join(cells))
    lines += ["", "Legend:", "  X    = Self", "NIC Legend:"]
    return "\n".join(lines + [f"  NIC{n}: mlx5_{n}" for n in range(len(nics))])


@pytest.fixture
def saved(tmp_path):
    def save(*texts):
        paths = [tmp_path / f"file{number}" for number in range(len(texts))]
        for path, text in zip(paths, texts):
            path.write_text(text)
        return paths

    return save


@pytest.fixture
def imported(saved):
    def read(*texts, hosts=None, **keys):
        return simulator.import_cluster(saved(*texts), keys, hosts=hosts)

    return read


def said(cluster, key):
    return " ".join(cluster.summary()[key])


def nics_of(graph, gpu):
    return [name for name in graph[gpu] if graph.nodes[name]["kind"] == "nic"]


@pytest.mark.parametrize("ports_report", [False, True])
def test_cables_count_once_and_parallel_ones_add_up(imported, ports_report):
    cluster = imported(ibnetdiscover(rail_cables(), ports_report))
    summary = cluster.summary()
    assert (summary["hosts"], summary["gpus"], summary["nics"]) == (
        ["n1", "n2", "n3", "n10"],
        32,
        8,
    )
    assert cluster.graph.edges["leaf0", "spine0"]["bandwidth"] == 2 * NDR
    ratios = {each["switch"]: each["ratio"] for each in summary["oversubscription"]}
    assert ratios == {"leaf0": 2, "leaf1": 2}
    assert summary["degraded_links"] == summary["warnings"] == summary["left_out"] == []


def test_a_fabric_like_a_preset_gives_the_presets_times(imported):
    graph = imported(ibnetdiscover(rail_cables())).graph
    preset = {"preset": "dgx-h100", "gpus": 32, "nics_per_node": 2}
    for kind in ("all_reduce", "all_gather", "all_to_all"):
        expected = simulator.collective(kind, "1GB", preset).time_s
        assert simulator.collective(kind, "1GB", graph).time_s == pytest.approx(expected)


def test_degraded_cables_are_named_and_keep_their_rate(imported):
    cables = rail_cables()
    cables[0] = (*cables[0][:4], "1xNDR")
    cables[-1] = (*cables[-1][:4], "4xHDR")
    cluster = imported(ibnetdiscover(cables))
    slow = cluster.summary()["degraded_links"]
    assert [(link["bandwidth"], link["usual_bandwidth"]) for link in slow] == [
        (NDR / 4, NDR),
        (NDR / 2, NDR),
    ]
    assert (slow[0]["source"], slow[0]["target"]) == ("n1 HCA-1 port 1", "leaf0 port 1")
    assert cluster.graph.edges["leaf1", "spine0"]["bandwidth"] == 1.5 * NDR
    sent = simulator.collective("send_recv", "100GB", cluster.graph, [0, 8])
    assert sent.time_s == pytest.approx(100e9 / (0.97 * NDR / 4), rel=0.01)


def test_what_is_not_a_compute_node_is_left_out_and_said(imported):
    others = [
        ("Mellanox Technologies Aggregation Node", 1, "leaf0", 65, "4xNDR"),
        ("MT4129 ConnectX7   Mellanox Technologies", 1, "leaf0", 30, "4xNDR"),
        ("ubuntu mlx5_0~a", 1, "leaf0", 31, "4xNDR"),
        ("ubuntu mlx5_0~b", 1, "leaf1", 31, "4xNDR"),
        ("manager mlx5_0", 1, "spine0", 40, "4xNDR"),
        ("far HCA-1", 1, "leaf9", 1, "4xNDR"),
        ("far HCA-2", 1, "leaf9", 2, "4xNDR"),
    ]
    text = ibnetdiscover(rail_cables() + others)
    cluster = imported(text)
    assert cluster.summary()["hosts"] == ["n1", "n2", "n3", "n10"]
    for words in ("aggregation nodes (1)", "(3 of 14)", "manager", "others: far"):
        assert words in said(cluster, "left_out")
    assert [each["ratio"] for each in cluster.summary()["oversubscription"]] == [6 / 2, 5 / 2]
    assert imported(text, hosts="manager,n[1-2]").summary()["hosts"] == ["manager", "n1", "n2"]


def test_a_missing_adapter_and_swapped_cables_are_found(imported):
    cables = [
        (f"n{host} HCA-{rail + 1}", 1, f"leaf{rail ^ (host == 3 and rail < 2)}", host, "4xNDR")
        for host in range(4)
        for rail in range(4)
        if (host, rail) != (0, 1)
    ]
    cables += [(f"leaf{rail}", 20, "spine0", rail, "4xNDR") for rail in range(4)]
    cluster = imported(ibnetdiscover(cables))
    short, swapped = cluster.summary()["warnings"]
    assert (short[-5:], swapped[-5:]) == (": n0.", ": n3.")
    assert cluster.graph.nodes["n0/HCA-3"]["rail"] == 2
    used = [nics_of(cluster.graph, f"n0/gpu{gpu}") for gpu in range(8)]
    assert used == [[f"n0/HCA-{n}"] for n in (1, 1, 1, 1, 3, 3, 4, 4)]


def test_a_dump_that_was_cut_short_is_noticed(imported):
    text = ibnetdiscover(rail_cables())
    assert "cut short" in said(imported(text.rpartition("vendid")[0]), "warnings")
    with pytest.raises(ScenarioError, match=r"file0:\d+: is not a whole line"):
        imported(text[: text.rindex('"S-') + 8])


def test_hostlists_keep_padding_and_gaps():
    assert expand("a[098-100,7],b,r[1-2]n[0-1]") == [
        *("a098", "a099", "a100", "a7", "b"),
        *("r1n0", "r1n1", "r2n0", "r2n1"),
    ]


@pytest.mark.parametrize("text", [TREE, TREE_YAML])
def test_slurm_uplinks_follow_from_the_nics_and_the_ratio(imported, text):
    cluster = imported(text, preset="dgx-a100", **{"fabric.oversubscription": 4})
    assert cluster.summary()["hosts"] == ["n08", "n09", "n10", "n12"]
    assert cluster.graph.edges["s0", "top"]["bandwidth"] == 2 * 8 * 25e9 / 4
    assert cluster.summary()["oversubscription"] == []
    assert "Oversubscription is 4:1" in said(cluster, "assumed")
    # Each half sends half of its 16 buffers to the other half.
    time_s = simulator.collective("all_to_all", "100GB", cluster.graph).time_s
    assert time_s == pytest.approx(16 * 100e9 / 2 / (0.89 * 0.97 * 100e9), rel=0.01)


def test_choosing_hosts_drops_idle_leaves_and_keeps_the_uplinks(imported):
    cluster = imported(TREE, hosts="n08")
    assert "s1" not in cluster.graph
    assert "s1" in said(cluster, "left_out")
    assert cluster.graph.edges["s0", "top"]["bandwidth"] == 2 * 8 * NDR


def test_a_node_on_two_switches_divides_its_nics(imported):
    graph = imported("SwitchName=a Nodes=n[1-2]\nSwitchName=b Nodes=n[1-2]").graph
    assert len(graph["a"]) == len(graph["b"]) == 2 * 8 / 2


def test_a_block_is_an_nvlink_domain_where_the_preset_has_racks(imported):
    text = "BlockName=b1 Nodes=n[1-2]\nBlockName=b2 Nodes=n[3-5]\nBlockSizes=2,4"
    graph = imported(text, preset="gb200-nvl72").graph
    assert (len(graph["b1/nvswitch"]), len(graph["b2/nvswitch"])) == (2 * 4, 3 * 4)


@pytest.mark.parametrize(
    ("gpus", "cell", "keys", "gpu", "peer", "bandwidth"),
    [
        (8, "NV18", {}, "h100", "nvswitch", 450e9),
        (8, "NV18", {"gpu": "b200"}, "b200", "nvswitch", 900e9),
        (8, "NV12", {}, "a100", "nvswitch", 300e9),
        (4, "NV4", {}, "a100", "gpu1", 100e9),
        (4, "NV6", {}, "h100", "gpu1", 150e9),
        (4, "NV6", {"gpu": "v100"}, "v100", "nvswitch", 150e9),
        (4, "PHB", {}, "a100", "pcie", 31.5e9),
    ],
)
def test_nvlinks_count_for_a_pair_or_for_a_switch(imported, gpus, cell, keys, gpu, peer, bandwidth):
    graph = imported(matrix(gpus, lambda a, b: cell), **keys).graph
    assert graph.nodes["node0/gpu0"]["gpu"] == gpu
    assert graph.edges["node0/gpu0", f"node0/{peer}"]["bandwidth"] == bandwidth


def test_a_gpu_with_fewer_nvlinks_is_degraded(imported):
    cluster = imported(matrix(8, lambda a, b: "NV16" if 5 in (a, b) else "NV18"))
    (link,) = cluster.summary()["degraded_links"]
    assert link["source"].startswith("GPU5")
    assert cluster.graph.edges["node0/gpu5", "node0/nvswitch"]["bandwidth"] == 16 * 25e9


def test_a_partial_mesh_forwards(imported):
    cluster = imported(matrix(4, lambda a, b: "NV3" if (b - a) % 2 else "SYS"))
    assert "passes through a third" in said(cluster, "assumed")
    near, far = (simulator.collective("send_recv", "1TB", cluster.graph, [0, n]) for n in (1, 2))
    assert far.time_s == pytest.approx(near.time_s / 2, rel=0.01)  # it goes both ways round


def test_bridged_pairs_meet_over_pcie(imported):
    text = matrix(4, lambda a, b: "NV18" if a // 2 == b // 2 else "SYS", ["PHB PHB SYS SYS"])
    graph = imported(text, gpus=8).graph
    for ranks, rate in (([0, 2], 0.82 * 63e9), ([0, 4], 0.97 * NDR)):
        time_s = simulator.collective("send_recv", "1TB", graph, ranks).time_s
        assert time_s == pytest.approx(1e12 / rate, rel=0.01)
    assert simulator.collective("all_reduce", "1GB", graph, range(4)).algorithm != "in-switch"


def test_a_storage_nic_is_not_given_to_a_gpu(imported):
    nics = ["PIX NODE SYS SYS", "NODE NODE SYS SYS", "SYS SYS PIX NODE"]
    cluster = imported(matrix(4, lambda a, b: "NV18", nics), TREE)
    assert cluster.summary()["nics"] == 4 * 2
    assert "mlx5_1" in said(cluster, "left_out")


def test_three_files_in_any_order(imported):
    node = matrix(4, lambda a, b: "NV4", ["SYS SYS PIX PIX", "PIX PIX SYS SYS"])
    for texts in permutations([ibnetdiscover(rail_cables()), "SwitchName=s Nodes=n[2-4]", node]):
        cluster = imported(*texts)
        assert cluster.summary()["hosts"] == ["n2", "n3"]
        assert nics_of(cluster.graph, "n2/gpu0") == ["n2/HCA-2"]
        assert "n4" in said(cluster, "left_out")


@pytest.mark.parametrize(
    ("texts", "keys", "words"),
    [
        ([""], {}, "is empty"),
        (["model: gpt2"], {}, "is not a description of a cluster"),
        ([TREE, TREE_YAML], {}, "and so is"),
        (["SwitchName=a Nodes=n[3-1]"], {}, "file0:1: .* is not a hostlist"),
        (["SwitchName=a Nodes=n[1-3"], {}, "is not a hostlist"),
        (["SwitchName=a Nodes=n[1-9999]x[1-9999]"], {}, "has over 262,144 names"),
        (["SwitchName=a Node=n1"], {}, "'node' is not understood"),
        (["SwitchName=a Nodes=n1\nSwitchName=a Nodes=n2"], {}, "file0:2: a is defined twice"),
        (["SwitchName=a Nodes=n1 Switches=b"], {}, "no switch is defined as b"),
        (["SwitchName=a Nodes=n1 Switches=b\nSwitchName=b Switches=a"], {}, "from each other"),
        (["SwitchName=a Nodes=n1\nSwitchName=b"], {}, "neither nodes nor switches"),
        (["RingName=r Nodes=n[1-4]"], {}, "ring topology is not modelled"),
        (["- topology: t\n  flat: true"], {}, "neither a tree nor blocks"),
        ([ibnetdiscover([("localhost HCA-1", 1, "leaf0", 1, "4xEDR")])], {}, "names its host"),
        ([matrix(4, lambda a, b: "NV4").partition("GPU3\t\t")[0]], {}, "no row for GPU3"),
        ([matrix(8, lambda a, b: "NV18")], {"preset": "dgx-a100"}, "18 NVLinks"),
        ([TREE], {"hosts": "n11"}, "no host named n11"),
        ([TREE], {"gpus": 8}, "is settled by Slurm"),
        ([TREE], {"preset": "tpu-v4"}, "is a torus"),
        ([TREE], {"fabric.routing": "ecmp"}, "has no effect"),
        ([ibnetdiscover(rail_cables())], {"nic_bandwidth": "1GB/s"}, "is settled by ibnetdiscover"),
    ],
)
def test_bad_input_is_refused(imported, texts, keys, words):
    with pytest.raises(ScenarioError, match=words):
        imported(*texts, **keys)


@pytest.mark.parametrize("name", ["site.graphml", "site.json"])
def test_the_saved_graph_runs_a_job_as_the_preset_does(cli, saved, tmp_path, name):
    files, out = saved(ibnetdiscover(rail_cables())), tmp_path / name
    ended = cli("import", "cluster", *files, "--hosts", "n[1-2]", "--out", out, "--json")
    assert json.loads(ended.out)["gpus"] == 16
    job = {
        "model": {"layers": 2, "hidden": 1024, "heads": 8, "vocab": 1024},
        "batch": {"global": 16, "seq_len": 512},
        "parallel": {"zero": 2},
        "training": {"offload": ["optimizer"]},
    }
    ours, preset = (
        simulator.run(job | {"cluster": cluster}).summary()["step_time_s"]
        for cluster in ({"graph": str(out)}, {"preset": "dgx-h100", "gpus": 16, "nics_per_node": 2})
    )
    assert ours == pytest.approx(preset)


def test_the_report_is_printed_and_names_stay_text(cli, saved):
    cables = [*rail_cables(), ("[red]\x1b[31m\x1b[2J HCA-1", 1, "leaf0", 30, "1xNDR")]
    ended = cli("import", "cluster", *saved(ibnetdiscover(cables)))
    assert ended.status == 0
    assert "The worst are leaf0 (2.12:1)" in ended.out
    assert r"[red]\x1b[2J HCA-1 port 1" in ended.out


def test_options_of_one_kind_of_import_are_refused_by_another(cli, saved):
    (file,) = saved(TREE)
    assert "only for import cluster" in cli("import", "megatron", file, "--out", "x.json").err
    assert "takes one file" in cli("import", "deepspeed", file, file).err
    assert ".graphml or .json" in cli("import", "cluster", file, "--out", "x.txt").err
