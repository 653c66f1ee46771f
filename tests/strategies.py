"""Random small scenarios, all of them valid.

Names come from the registries and the schema, so a new schedule, precision, framework, fabric or
flag is drawn as soon as it is declared. Only numbers, and what cannot go together, are written
here. tests/properties/test_coverage.py says what is never drawn.
"""

import os
from functools import cache
from itertools import product
from math import gcd

import networkx as nx
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st

from schedules.layers.registry import SUBLAYERS
from schedules.optimizers.registry import OPTIMIZERS
from schedules.pipelines.actions import ScheduleError
from schedules.pipelines.registry import AUTO, SCHEDULES, orders_of
from simulator.scenario.schema.sections import Scenario
from topologies.hardware.gpus import GPUS
from topologies.hardware.presets import CLUSTERS

MAX_GPUS = 24
JOB_KEYS = ("model", "batch", "parallel", "training")
OFFLINE = ("dpo", "distillation")  # the methods that need not generate

# `make hunt` sets these two, for a long run on other examples.
SCALE = int(os.environ.get("CLUSTERSIM_SCALE", 1))
SEED = os.environ.get("CLUSTERSIM_SEED", "")


def examples(count):
    """Settings for a quick, repeatable test.

    Shrinking a failure takes minutes, so it is done only if CLUSTERSIM_SHRINK is set.
    """
    chosen = settings(
        max_examples=count * SCALE,
        database=None,
        deadline=None,
        phases=[Phase.generate, *[Phase.shrink] * ("CLUSTERSIM_SHRINK" in os.environ)],
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: seed(SEED + test.__name__)(chosen(test))


def schema_under(table, tables, prefix=""):
    """Yields each dotted key of a JSON Schema's table, with the schema of its usual form."""
    for name, entry in table["properties"].items():
        while "anyOf" in entry:
            entry = entry["anyOf"][0]
        if "$ref" in entry:
            inner = tables[entry["$ref"].rpartition("/")[2]]
            yield from schema_under(inner, tables, f"{prefix}{name}.")
        else:
            yield prefix + name, entry


@cache
def schema():
    whole = Scenario.model_json_schema()
    return dict(schema_under(whole, whole["$defs"]))


def choices(key):
    """The names that a key takes, alone or in a list; or false and true; or else nothing."""
    entry = schema()[key].get("items", schema()[key])
    return [False, True] if entry.get("type") == "boolean" else entry.get("enum", [])


def named(key):
    one = st.sampled_from(choices(key))
    return st.lists(one, min_size=1, max_size=3, unique=True) if "items" in schema()[key] else one


def table_of(section, **others):
    """Some of a section's flags and named keys, and of the `others`. None leaves a key out."""
    own = (key for key in schema() if key.rpartition(".")[0] == section and choices(key))
    keys = {key.rpartition(".")[2]: named(key) for key in own} | others
    return some_of(**{name: values for name, values in keys.items() if values is not None})


def among(*values):
    return st.sampled_from(values)


def some_of(**keys):
    return st.fixed_dictionaries({}, optional=keys)


def divisors_of(number):
    return among(*(d for d in range(1, number + 1) if number % d == 0))


@st.composite
def clusters(draw, gpus, precision):
    able = [name for name, gpu in GPUS.items() if gpu.supports(precision)]
    preset = draw(among(*(name for name in CLUSTERS if CLUSTERS[name].gpu.supports(precision))))
    per_node = draw(among(2, 1, 3, 4, 8))
    fabric = table_of(
        "cluster.fabric",
        nodes_per_leaf=among(1, 2, 3),
        nodes_per_pod=among(2, 3, 5),
        oversubscription=among(2, 7, 1.5, [2, 3]),
    )
    cluster = {"preset": preset, "gpus": gpus, "gpus_per_node": per_node, "fabric": draw(fabric)}
    if cluster["fabric"].get("kind", CLUSTERS[preset].fabric.kind) in ("multi-plane", "rail-only"):
        cluster["fabric"].pop("nodes_per_pod", None)
        cluster["gpus_per_node"] = per_node = gcd(gpus, per_node)  # planes need whole nodes
    if CLUSTERS[preset].gpus_per_domain:
        cluster["gpus_per_domain"] = 2 * per_node
    elif draw(st.booleans()):
        cluster["gpu"] = {"name": draw(among(*able))}
    return cluster | draw(
        table_of(
            "cluster",
            preset=None,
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


# The sizes that a kind of sublayer needs. Every degree that `layouts` draws divides them.
SIZES = {
    "mla": {"q_rank": 96, "kv_rank": 64, "nope_dim": 32, "rope_dim": 16, "v_dim": 32},
    "dsa": {"heads": 4, "head_dim": 32, "top_k": 128},
    "mamba": {"heads": 48, "groups": 24, "state": 32},
    "deltanet": {"key_heads": 24, "value_heads": 48, "key_dim": 32, "value_dim": 32},
    "layer_embedding": {"width": 48},
}


@st.composite
def patterns(draw):
    """The sublayers of one or two layers, which repeat: a transformer's, or any at all."""
    usual = among(["attention", "mlp"], ["attention", "experts"], ["mla", "experts"])
    any_kind = among(*SUBLAYERS)
    layer = st.tuples(any_kind, among("mlp", "experts")) | st.lists(
        any_kind, min_size=1, max_size=3
    )
    return [draw(each) for each in draw(among([usual], [layer], [layer, layer]))]


@st.composite
def shapes(draw, layers, pattern, pp):
    kinds = [name for layer in pattern for name in layer]
    model = {"layers": layers, "hidden": draw(among(384, 1536)), "heads": 24, "vocab": 1001}
    model["layer_types"] = ["+".join(layer) for layer in pattern]
    model |= draw(
        table_of(
            "model",
            kv_heads=among(12, 4),
            sliding_window=among(64),
            full_attention_layers=among([0]),
            full_attention=table_of("model.full_attention", kv_heads=among(4)),
            shared_kv_layers=among(1) if pp == 1 < layers else None,
            learned_positions=among(768),
            mtp_layers=among(1, 2),
        )
    )
    is_usual = set(model["layer_types"]) <= {"attention+mlp", "attention+experts"}
    if model.get("post_norms") or not is_usual:
        model.pop("parallel_residual", None)
    for kind in kinds:
        for name in (kind, *SUBLAYERS[kind].builds_on):
            if SUBLAYERS[name].has_table:
                model[name] = SIZES.get(name, {}) | draw(table_of(f"model.{name}"))
    if "experts" in kinds:
        routing = draw(among({}, {"groups": 4, "max_groups": 2})) | draw(
            some_of(skew=among(1.5, 4), spread=among(0.5))
        )
        model |= {"experts": 24, "top_k": draw(among(2, 4)), "routing": routing}
        model |= draw(some_of(shared_experts=among(1), expert_latent=among(192)))
    if model["layer_types"] in (["attention+experts"], ["mla+experts"]) and draw(st.booleans()):
        del model["layer_types"]
        model["dense_layers"] = min(1, layers - 1)
    return model


@st.composite
def trainings(draw, zero, accumulates, has_attention):
    lora = table_of(
        "training.lora",
        rank=among(4),
        # Queries are always among the targets, so that some weight is trained.
        targets=named("training.lora.targets").map(lambda names: sorted({"q", *names})),
    )
    training = draw(
        table_of(
            "training",
            bf16_layers=among(1),
            loss_chunks=among(3),
            recompute_layers=among(0, 1, 2),
            recompute_every=among(2, 3),
            offload_layers=among(1),
            capacity_factor=among(1.25),
            dispatch_sync=among("50us"),
            overlap=table_of("training.overlap"),
            lora=lora if has_attention else None,
        )
    )
    training["precision"] = draw(named("training.precision"))
    barred = {"parameters"} if zero < 3 else set()
    if not OPTIMIZERS[training.get("optimizer", "adam")].runs_on_cpu:
        barred |= {"optimizer", "parameters"}
    training["offload"] = [name for name in training.get("offload", []) if name not in barred]
    if accumulates or "optimizer" in training["offload"]:
        training.pop("optimizer_in_backward", None)
    if training.get("fp8_scaling") == "row":
        training.pop("fp8_gather", None)
    return training


@st.composite
def layouts(draw, kinds):
    """Degrees whose product is at most MAX_GPUS, and that these kinds of sublayer can run under."""
    options = {"pp": (2, 1, 3, 4), "tp": (1, 2, 4), "cp": (1, 1, 2, 3), "dp": (2, 1, 3, 4, 6)}
    for axis in ("tp", "cp"):
        if not kinds or any(axis not in SUBLAYERS[name].axes for name in kinds):
            options[axis] = (1,)
    if "layer_embedding" in kinds:
        options["pp"] = (1,)
    degrees, room = {}, MAX_GPUS
    for axis, each in options.items():
        degrees[axis] = draw(among(*(n for n in each if n <= room)))
        room //= degrees[axis]
    return degrees


@cache
def counts_of(schedule, pp):
    """The pairs of chunks a rank and microbatches that a schedule takes under any framework."""
    if schedule == AUTO:
        return [(1, pp), (1, pp + 1), (2, 2)]

    def takes(chunks, microbatches):
        try:
            for runtime, paired in product(("megatron", "pytorch"), (False, True)):
                orders_of(schedule, pp, microbatches, chunks, runtime, paired=paired)
        except ScheduleError:
            return False
        return True

    entry = SCHEDULES[schedule]
    chunks = (1, 2, 3) if entry.takes_chunks else (entry.chunks,)
    microbatches = sorted({1, 2, pp, pp + 1, 2 * pp, 2 * pp + 1})
    return [pair for pair in product(chunks, microbatches) if takes(*pair)]


@st.composite
def at_two_sites(draw, scenario):
    """The scenario on two halves of its cluster, under DiLoCo if each can hold whole replicas."""
    cluster, parallel, training = (
        dict(scenario[key]) for key in ("cluster", "parallel", "training")
    )
    cluster["gpus_per_node"] = gcd(cluster["gpus"] // 2, cluster["gpus_per_node"])
    limit = draw(some_of(flow_limit=among("300MB/s")))
    cluster["sites"] = {"count": 2, "bandwidth": "2GB/s", "latency": "1ms"} | limit
    experts = parallel.get("ep", 1) * parallel.get("expert_tp", 1) * parallel["pp"]
    if parallel["dp"] % 2 == cluster["gpus"] // 2 % experts == 0:
        dtype, delay = draw(named("training.sync.dtype")), draw(among(0, 1))
        training["sync"] = {"every": 6, "fragments": 2, "delay": delay, "dtype": dtype}
        parallel = {k: v for k, v in parallel.items() if k not in ("order", "shard_group")}
    return scenario | {"cluster": cluster, "parallel": parallel, "training": training}


@st.composite
def scenarios(draw):
    scenario = draw(at_one_site())
    is_split = scenario["cluster"]["gpus"] % 2 == 0 and draw(among(False, False, False, True))
    return draw(at_two_sites(scenario)) if is_split else scenario


@st.composite
def at_one_site(draw):
    pattern = draw(patterns()) if draw(among(True, True, True, False)) else []  # or a profile
    kinds = {name for layer in pattern for name in layer}
    parallel = draw(layouts(kinds))
    tp, cp, dp, pp = (parallel[axis] for axis in ("tp", "cp", "dp", "pp"))
    schedule = draw(among(*SCHEDULES, AUTO).filter(lambda name: counts_of(name, pp)))
    chunks, microbatches = draw(among(*counts_of(schedule, pp)))
    layers = max(pp * chunks + draw(among(0, 1, 3)), len(pattern))
    parallel |= {"schedule": schedule, "virtual_stages": chunks, "zero": draw(among(0, 1, 2, 3))}
    parallel |= draw(
        table_of(
            "parallel",
            shard_group=divisors_of(dp * cp),
            bucket_size=among("2MB", "50MB"),
            prefetch=among(0, 2),
            order=st.permutations(["tp", "cp", "dp", "pp"]).map("-".join),
            layer_split=among("balanced", *["ends-lighter"] * bool(pattern)),
        )
    )
    if "dsa" in kinds:
        parallel["cp_style"] = "all-gather"
    if "experts" in kinds:
        parallel["ep"] = ep = draw(
            divisors_of(gcd(24, tp * cp * dp)).map(lambda d: gcd(24, tp * cp * dp) // d)
        )
        parallel["expert_tp"] = draw(divisors_of(gcd(2, tp * cp * dp // ep)))
    training = draw(trainings(parallel["zero"], microbatches * pp > 1, "attention" in kinds))
    documents = among({"median": 100, "sigma": 1.5}, {"lengths": [50, 768]})
    uneven = st.fixed_dictionaries({"documents": documents, "packing": named("batch.packing")})
    data, micro = draw(st.just({}) | uneven) if pattern else {}, draw(among(1, 2))
    return {
        "model": draw(shapes(layers, pattern, pp) if pattern else profiles(layers)),
        "cluster": draw(clusters(tp * cp * dp * pp, training["precision"])),
        "batch": {"global": dp * micro * microbatches, "micro": micro, "seq_len": 768} | data,
        "parallel": parallel,
        "training": training,
        "steps": draw(among(1, 1, 2)),
        "seed": draw(among(0, 1)),
    }


@st.composite
def post_trained(draw):
    """A random scenario under any method of post-training."""
    scenario = draw(at_one_site())
    model, batch, cluster = (dict(scenario[key]) for key in ("model", "batch", "cluster"))
    has_shape = "profile" not in model
    post = {"method": draw(named("post_training.method") if has_shape else among(*OFFLINE))}
    if post["method"] == "distillation":
        post["teacher"] = model | (draw(some_of(hidden=among(768))) if has_shape else {})
    else:
        post |= draw(some_of(reference=st.booleans()))
    generates = post["method"] not in OFFLINE or ("teacher" in post and draw(st.booleans()))
    if has_shape and (generates or "documents" not in batch):
        batch.pop("documents", None)
        responses = among({"mean": 40}, [10, 200], {"median": 30, "sigma": 1})
        post |= draw(some_of(responses=responses, prompt_len=among(1, 100)))
    if has_shape and generates:
        own = draw(among(0, cluster["gpus"]))
        post["generation"] = {"gpus": own, "engine": draw(named("post_training.generation.engine"))}
        if post["generation"]["engine"] == "vllm":
            post["generation"]["tp"] = draw(divisors_of(gcd(2, cluster["gpus"])))
            post["generation"] |= {} if own else draw(some_of(sleeps=st.booleans()))
        post |= draw(some_of(oversampling=among(2)))
        post |= {"staleness": draw(among(0, 1)), "update_batch": batch["global"]}
        cluster["gpus"] += own
        batch["global"] *= draw(among(1, 2))
        post["samples_per_prompt"] = draw(divisors_of(gcd(4, batch["global"])))
    return scenario | {"batch": batch, "cluster": cluster, "post_training": post}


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
    preset, kind = draw(named("cluster.preset")), draw(named("cluster.fabric.kind"))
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
        some_of(
            collective_algorithm=named("cluster.collective_algorithm"), nics_per_node=among(1, 2)
        )
    )
    cluster |= {"nic_bandwidth": draw(among("1GB/s", "100Gb/s"))}
    if CLUSTERS[preset].gpus_per_domain:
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
