"""Random small scenarios, all of them valid.

Each section has a strategy of its own. A new fabric is a name in `FABRICS`, a new schedule a row in
`SCHEDULES`, and a new section one more entry in what `scenarios` returns.
"""

import os
from math import gcd

import networkx as nx
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

from topologies.collectives import plans
from topologies.hardware import presets

MAX_GPUS = 24
PRESETS = ["ideal", "dgx-a100", "dgx-h100", "h800"]
FABRICS = ["rail", "fat-tree"]
FRAMEWORKS = [
    "textbook",
    "megatron",
    "pytorch",
    "deepspeed",
    "torchtitan",
    "transformers",
    "maxtext",
]

# For p pipeline ranks: the chunks a rank, and the microbatch counts, that each schedule takes.
SCHEDULES = {
    "1f1b": lambda p: ([1], [p, p + 1, 2 * p]),
    "naive": lambda p: ([1], [1, 2]),
    "gpipe": lambda p: ([1], [1, 2, 5]),
    "interleaved": lambda p: ([1, 2, 3], [p, 2 * p]),
    "looped-bfs": lambda p: ([1, 2], [1, 3, p]),
    "zb-h1": lambda p: ([1, 2], [1, p, 2 * p]),
    "zb-h2": lambda p: ([1], [1, p, 2 * p]),
    "zb-v": lambda p: ([2], [1, p, 2 * p]),
    "dualpipe-v": lambda p: ([2], [2 * p, 2 * p + 1]),
    "dualpipe": lambda p: ([1], [2 * p, 2 * p + 2] if p % 2 == 0 else []),
}


def examples(count):
    """Settings for a quick, repeatable test.

    For a longer hunt, set CLUSTERSIM_EXAMPLES=2000. Shrinking a failure takes minutes, so it is
    done only if CLUSTERSIM_SHRINK is set.
    """
    return settings(
        max_examples=int(os.environ.get("CLUSTERSIM_EXAMPLES", count)),
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate, *[Phase.shrink] * ("CLUSTERSIM_SHRINK" in os.environ)],
        suppress_health_check=list(HealthCheck),
    )


def among(*values):
    return st.sampled_from(values)


def some_of(**keys):
    return st.fixed_dictionaries({}, optional=keys)


def divisors_of(number):
    return among(*(d for d in range(1, number + 1) if number % d == 0))


@st.composite
def clusters(draw, gpus):
    preset, per_node = draw(among(*PRESETS)), draw(among(2, 1, 3, 4, 8))
    fabric = some_of(
        kind=among(*FABRICS),
        nodes_per_leaf=among(1, 2, 3),
        nodes_per_pod=among(2, 3, 5),
        oversubscription=among(2, 7, 1.5, [2, 3]),
    )
    cluster = {"preset": preset, "gpus": gpus, "gpus_per_node": per_node, "fabric": draw(fabric)}
    return cluster | draw(
        some_of(
            nics_per_node=among(1, 2, per_node),
            nic_bandwidth=among("1GB/s", "100Gb/s", "70MB/s"),
            scale_up_bandwidth=among("3GB/s", "100GB/s"),
        )
    )


@st.composite
def tori(draw, gpus):
    rows = draw(divisors_of(gpus))
    fabric = {"kind": "torus", "shape": f"{rows}x{gpus // rows}"}
    return {"preset": draw(among("tpu-v5e", "dgx-h100")), "gpus": gpus, "fabric": fabric}


@st.composite
def own_graphs(draw, gpus):
    """A random tree of GPUs and switches, with some more cables that give it other routes."""
    graph = nx.Graph()
    graph.add_nodes_from((f"s{n}" for n in range(draw(among(2, 1, 3)))), kind="switch")
    switches = list(graph)
    graph.add_nodes_from((f"g{n}" for n in range(gpus)), kind="gpu", gpu="h100")
    names, rate = list(graph), among("10GB/s", "1GB/s", "100GB/s")
    for number, name in enumerate(names[1:], 1):
        graph.add_edge(name, draw(among(*switches[:number])), bandwidth=draw(rate))
    for a, b in draw(st.lists(st.tuples(among(*names), among(*names)), min_size=2, max_size=8)):
        if a != b:
            graph.add_edge(a, b, bandwidth=draw(rate))
    return {"graph": graph}


@st.composite
def on_tori_and_own_graphs(draw):
    """A random scenario, moved to a network in which a fault can leave a route with no links."""
    scenario = draw(scenarios())
    gpus = scenario["cluster"]["gpus"]
    training = scenario["training"] | {"precision": "bf16", "offload": []}
    return scenario | {"cluster": draw(tori(gpus) | own_graphs(gpus)), "training": training}


@st.composite
def profiles(draw, layers):
    time = among("1ms", "2ms", "0.37ms", "11us")
    table = st.fixed_dictionaries(
        {"forward": time, "backward_input": time, "backward_weight": time},
        optional={
            "paired": time,
            "parameters": among(1_000_003, 20_000_000),
            "output": among("1MB", "30MB"),
            "saved": among("10MB", 12_345),
        },
    )
    return {
        "layers": layers,
        "profile": draw(table | st.lists(table, min_size=layers, max_size=layers)),
    }


@st.composite
def transformers(draw, layers, experts):
    model = {"layers": layers, "hidden": draw(among(384, 1536)), "heads": 24, "vocab": 1001}
    model |= draw(
        some_of(
            kv_heads=among(12, 4),
            gated_mlp=st.booleans(),
            tied_embeddings=st.booleans(),
            sliding_window=among(64),
            mla=among({"q_rank": 96, "kv_rank": 64, "nope_dim": 32, "rope_dim": 16, "v_dim": 32}),
        )
    )
    if experts:
        routing = draw(among({}, {"groups": 4, "max_groups": 2})) | draw(
            some_of(skew=among(1.5, 4), spread=among(0.5))
        )
        model |= {"experts": 24, "top_k": draw(among(2, 4)), "routing": routing}
        model |= draw(some_of(shared_experts=among(1), dense_layers=among(min(1, layers - 1))))
    return model


def trainings(has_fp8):
    flags = dict.fromkeys(("dp", "tp", "cp", "pp", "ep", "steps"), st.booleans())
    modules = st.lists(
        among("attention", "norm", "activation", "mla", "mlp", "moe", "shared_experts"),
        min_size=1,
        unique=True,
    )
    return some_of(
        framework=among(*FRAMEWORKS),
        precision=among("fp16", "fp32", *["fp8"] * has_fp8),
        attention=among("unfused", "flash2"),
        dropout=st.booleans(),
        recompute=among("full", "selective", "per-op"),
        recompute_modules=modules,
        recompute_layers=among(0, 1, 2),
        recompute_every=among(2, 3),
        offload=among([], ["activations"], ["optimizer"], ["activations", "optimizer"]),
        keep=among(["q", "attention"], ["out", "mlp_out"]),
        keep_on_host=st.booleans(),
        offload_layers=among(1),
        compile=st.booleans(),
        cuda_graphs=among(["attention", "router"], ["step"]),
        loss=among("fused", "chunked", "fused-linear"),
        master_dtype=among("none", "bf16"),
        reduce_dtype=among("fp32"),
        optimizer=among("adam8bit"),
        dispatcher=among("all-gather", "deepep", "hybridep"),
        capacity_factor=among(1.25),
        dispatch_sync=among("50us"),
        overlap=some_of(**flags),
    )


@st.composite
def layouts(draw, splits_layers):
    """Degrees whose product is at most MAX_GPUS."""
    choices = {"pp": (2, 1, 3, 4), "tp": (1, 2, 4), "cp": (1, 1, 2, 3), "dp": (2, 1, 3, 4, 6)}
    degrees, room = {}, MAX_GPUS
    for axis, options in choices.items():
        whole = axis in ("tp", "cp") and not splits_layers
        degrees[axis] = 1 if whole else draw(among(*(n for n in options if n <= room)))
        room //= degrees[axis]
    return degrees


@st.composite
def scenarios(draw):
    kind = draw(among("profile", "dense", "experts"))
    parallel = draw(layouts(splits_layers=kind != "profile"))
    tp, cp, dp, pp = (parallel[axis] for axis in ("tp", "cp", "dp", "pp"))
    schedule = draw(among(*(name for name, takes in SCHEDULES.items() if takes(pp)[1])))
    chunks, microbatches = (draw(among(*options)) for options in SCHEDULES[schedule](pp))
    layers = pp * chunks + draw(among(0, 1, 3))
    parallel |= {"schedule": schedule, "virtual_stages": chunks, "zero": draw(among(0, 1, 2, 3))}
    parallel |= draw(
        some_of(
            shard_group=divisors_of(dp * cp),
            bucket_size=among("2MB", "50MB"),
            prefetch=among(0, 2),
            sequence_parallel=st.booleans(),
            cp_style=among("all-gather", "ulysses"),
            order=st.permutations(["tp", "cp", "dp", "pp"]).map("-".join),
            layer_split=among("balanced", *["ends-lighter"] * (kind != "profile")),
        )
    )
    if kind == "experts":
        parallel["ep"] = ep = draw(
            divisors_of(gcd(24, tp * cp * dp)).map(lambda d: gcd(24, tp * cp * dp) // d)
        )
        parallel["expert_tp"] = draw(divisors_of(gcd(2, tp * cp * dp // ep)))
    model = profiles(layers) if kind == "profile" else transformers(layers, kind == "experts")
    cluster, micro = draw(clusters(tp * cp * dp * pp)), draw(among(1, 2))
    training = draw(trainings(has_fp8=cluster["preset"] != "dgx-a100"))
    documents = among({"median": 100, "sigma": 1.5}, {"lengths": [50, 768]})
    uneven = st.fixed_dictionaries(
        {"documents": documents, "packing": among("packed", "balanced", "padded")}
    )
    data = draw(st.just({}) | uneven) if kind != "profile" else {}
    offload = training.get("offload", [])
    if kind != "profile":
        training |= draw(
            some_of(lora=among({"rank": 4}, {"targets": ["out", "mlp"], "base": "nf4"}))
        )
    if "optimizer" not in offload:
        training |= draw(some_of(optimizer=among("muon")))
        if microbatches == pp == 1:
            training["optimizer_in_backward"] = draw(st.booleans())
    if parallel["zero"] == 3 and draw(st.booleans()):
        training["offload"] = [*offload, "parameters"]
    return {
        "model": draw(model),
        "cluster": cluster,
        "batch": {"global": dp * micro * microbatches, "micro": micro, "seq_len": 768} | data,
        "parallel": parallel,
        "training": training,
        "steps": draw(among(1, 1, 2)),
        "seed": draw(among(0, 1)),
    }


JOB_KEYS = ("model", "batch", "parallel", "training")


@st.composite
def shared_clusters(draw):
    """One or two random jobs, placed on any preset with any fabric."""
    scenario = draw(scenarios())
    sources = [scenario, *draw(st.lists(scenarios() | st.just(scenario), max_size=1))]
    jobs = [
        {key: each[key] for key in JOB_KEYS}
        | {
            "placement": {
                "gpus": each["cluster"]["gpus"],
                "nodes": draw(among("packed", "scattered")),
            },
            "start": draw(among(0, "1ms")),
            "training": each["training"] | {"precision": "bf16"},
        }
        for each in sources
    ]
    preset, kind = draw(among(*presets.CLUSTERS)), draw(among(*presets.FABRICS))
    gpus = 4 * (sum(job["placement"]["gpus"] for job in jobs) // 4 + draw(among(1, 2)))
    fabric = {
        "kind": kind,
        "nodes_per_leaf": draw(among(1, 2)),
        "oversubscription": draw(among(3, 1)),
    }
    fabric |= draw(among({"routing": "ecmp"}, {"routing": "ecmp", "queue_pairs": 3}, {}))
    if kind == "torus":
        fabric |= draw(some_of(shape=among("2x2", f"4x{gpus // 4}")))
    cluster = {"preset": preset, "gpus": gpus, "gpus_per_node": draw(among(2, 4)), "fabric": fabric}
    cluster |= draw(
        some_of(collective_algorithm=among(*plans.ALGORITHMS), nics_per_node=among(1, 2))
    )
    cluster |= {"nic_bandwidth": draw(among("1GB/s", "100Gb/s"))}
    if preset == "gb200-nvl72":
        cluster["gpus_per_domain"] = 8
    return {"cluster": cluster, "jobs": jobs, "seed": scenario["seed"]}


@st.composite
def faults(draw, healthy, lasting=False):
    """One fault within the healthy run. A lasting one is of the network, from start to end."""
    network, end_s = healthy.record.system.network, healthy.record.end_ns / 1e9
    rank = st.integers(0, healthy.gpus - 1)
    cables = [
        [network.names[a], network.names[b]]
        for a, b, rate in zip(network.source, network.target, network.bandwidth)
        if rate < float("inf")
    ]
    switches = [name for name, kind in zip(network.names, network.kinds) if kind == "switch"]
    kinds = {
        "straggler": {"rank": rank | st.lists(rank, min_size=2), "slowdown": among(1.5, 1.01, 7)},
        "gpu_down": {"rank": rank},
        "jitter": {"sigma": among("2%", "30%")},
    }
    if cables:
        kinds["slow_link"] = {"link": among(*cables), "bandwidth": among("25%", "3%", "90%")}
        kinds["link_down"] = {"link": among(*cables)}
    if switches:
        kinds["switch_down"] = {"switch": among(*switches)}
    if lasting and cables:
        kind = draw(among(*(k for k in ("link_down", "switch_down", "slow_link") if k in kinds)))
        return {"kind": kind, **draw(st.fixed_dictionaries(kinds[kind]))}
    kind = draw(among(*kinds))
    at_s = end_s * draw(among(0, 0.1, 0.37, 0.5, 0.9))
    fault = {"kind": kind, "at": at_s, **draw(st.fixed_dictionaries(kinds[kind]))}
    if kind != "gpu_down" and (lasts := draw(among(0.2, None, 0.01, 2))):
        fault["until"] = at_s + lasts * end_s
    return fault
