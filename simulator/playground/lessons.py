"""The lessons that the playground opens on. Each is small enough to redraw as a slider moves."""

from simulator.playground.controls import Control, Lesson, each
from simulator.scenario.read.source import Overrides, load

SCHEDULES = {
    "Naive": "naive",
    "GPipe": "gpipe",
    "1F1B": "1f1b",
    "Interleaved": "interleaved",
    "ZB-H1": "zb-h1",
    "ZB-V": "zb-v",
    "DualPipe": "dualpipe",
}
_LAYER = {"forward": "2ms", "backward_input": "2ms", "backward_weight": "2ms"}
_DATA_PARALLEL = {
    "model": {"layers": 8, "profile": {**_LAYER, "parameters": "25M", "saved": "100MB"}},
    "cluster": {"preset": "ideal", "gpus": 4, "nic_bandwidth": "25GB/s", "gpu": {"memory": "5GB"}},
    "batch": {"global": 4},
    "training": {"framework": "textbook"},
}
_TWO_NODES = {"preset": "dgx-h100", "gpus": 16, "fabric": "fat-tree"}


def _switch(name: str, label: str, key: str, default: str) -> Control:
    return Control(name, label, {"Off": {key: False}, "On": {key: True}}, default, is_slider=False)


def _network(rates: list[str], default: str) -> Control:
    return Control("network", "Network, per GPU", each("cluster.nic_bandwidth", rates), default)


def _a_layer_for_each_chunk(keys: Overrides) -> Overrides:
    """Cut the same model so that each pass is one op, and so one box in the timeline."""
    chunks = 2 if keys["parallel.schedule"] in ("interleaved", "zb-v") else 1
    layers = keys["parallel.pp"] * chunks
    times = {f"model.profile.{part}": f"{48 // layers}ms" for part in _LAYER}
    return {"model.layers": layers, **times, "model.profile.saved": f"{6000 // layers}MB"}


def _no_overlap_without_traffic(keys: Overrides) -> Overrides:
    """A degree of 1 sends nothing, so the overlap would only draw a warning."""
    return {"training.overlap.tp": False} if keys["parallel.tp"] == 1 else {}


def _half_the_gpus_generate(keys: Overrides) -> Overrides:
    """The placements that say how stale generation may be give it a pool of its own."""
    is_apart = "post_training.staleness" in keys
    return {"post_training.generation.gpus": keys["cluster.gpus"] // 2} if is_apart else {}


_BUBBLES = Lesson(
    "bubbles",
    "Pipeline bubbles",
    "One model, cut into equal stages on ideal GPUs",
    "The gaps are the bubble: stages wait while the pipeline fills and drains. Add microbatches "
    "and its share shrinks. When nothing is sent, 1F1B has GPipe's bubble in less memory.",
    load({"cluster": {"preset": "ideal", "nic_bandwidth": "25GB/s", "gpu": {"memory": "20GB"}}}),
    (
        Control(
            "microbatches", "Microbatches", each("batch.global", [1, 2, 4, 6, 8, 12, 16, 24]), "8"
        ),
        Control(
            "stages",
            "Pipeline ranks",
            {str(n): {"cluster.gpus": n, "parallel.pp": n} for n in (2, 3, 4, 6, 8)},
            "4",
        ),
        Control(
            "sent",
            "Sent between stages",
            {"Nothing": {}} | each("model.profile.output", ["50 MB", "100 MB", "200 MB"]),
            "Nothing",
        ),
        Control(
            "schedule",
            "Schedule",
            {text: {"parallel.schedule": name} for text, name in SCHEDULES.items()},
            "GPipe",
            is_slider=False,
        ),
    ),
    focus="bubble",
    follows=_a_layer_for_each_chunk,
)

_BUCKETS = Lesson(
    "buckets",
    "Gradient buckets",
    "8 layers with 50 MB of gradients each, data-parallel on 4 ideal GPUs",
    "A bucket's all-reduce starts once its gradients are ready. Shrink the buckets, and all but "
    "the last hide behind the backward pass, unless the network is too slow to keep up.",
    load(_DATA_PARALLEL),
    (
        Control(
            "bucket",
            "Bucket size",
            each("parallel.bucket_size", ["50 MB", "100 MB", "200 MB", "400 MB"]),
            "200 MB",
        ),
        _network(["5 GB/s", "10 GB/s", "25 GB/s", "50 GB/s", "100 GB/s"], "25 GB/s"),
        _switch("overlap", "Overlap with the backward pass", "training.overlap.dp", "On"),
    ),
    focus="dp",
)

_ZERO = Lesson(
    "zero",
    "ZeRO's stages",
    "200M parameters with Adam, data-parallel on ideal GPUs",
    "Watch the memory: stage 1 shards the optimizer's state, stage 2 the gradients too, and "
    "stage 3 the weights. Only stage 3 sends more, half as much again.",
    load(_DATA_PARALLEL, {"cluster.gpu.memory": "3GB"}),
    (
        Control("stage", "ZeRO stage", each("parallel.zero", range(4)), "0"),
        Control(
            "gpus",
            "GPUs",
            {str(n): {"cluster.gpus": n, "batch.global": n} for n in (2, 4, 8, 16)},
            "4",
        ),
        _network(["5 GB/s", "10 GB/s", "25 GB/s", "50 GB/s", "100 GB/s"], "25 GB/s"),
    ),
    focus="dp",
)

_TENSOR = Lesson(
    "tensor",
    "Tensor parallelism",
    "2 layers of GPT-3 175B on 16 H100s, with the same work for each GPU at every degree",
    "Within a node, the collectives run on NVLink. Raise the degree past the node's size and "
    "they cross the slower network: the exposed traffic jumps.",
    load(
        {
            "model": {"preset": "gpt3-175b", "layers": 2, "vocab": 8192, "learned_positions": 8192},
            "cluster": _TWO_NODES,
            "batch": {"global": 16, "seq_len": 8192},
        }
    ),
    (
        Control(
            "tp",
            "Tensor-parallel degree",
            {
                str(n): {"parallel.tp": n, "batch.micro": n, "parallel.zero": int(n < 16)}
                for n in (1, 2, 4, 8, 16)
            },
            "8",
        ),
        Control("node", "GPUs in a node", each("cluster.gpus_per_node", [4, 8, 16]), "8"),
        _network(["12.5 GB/s", "25 GB/s", "50 GB/s"], "12.5 GB/s"),
        _switch("overlap", "Overlap with the GEMMs", "training.overlap.tp", "Off"),
    ),
    focus="tp",
    follows=_no_overlap_without_traffic,
)

_EXPERTS = Lesson(
    "experts",
    "Hiding all-to-alls",
    "A layer of Qwen3 235B, with the experts spread over 16 H100s in two nodes",
    "The GPU waits while all-to-alls carry tokens to the experts and back. Turn the overlap on, "
    "and one microbatch computes while another's tokens travel.",
    load(
        {
            "model": {"preset": "qwen3-235b-a22b", "layers": 1, "vocab": 8192},
            "model.routing.spread": 0,
            "cluster": _TWO_NODES,
            "batch": {"global": 64, "seq_len": 8192},
            "parallel": {"ep": 16, "zero": 1},
        }
    ),
    (
        _switch("overlap", "Overlap two microbatches", "training.overlap.ep", "Off"),
        _network(["12.5 GB/s", "25 GB/s", "50 GB/s", "100 GB/s"], "50 GB/s"),
        Control("ep", "Expert-parallel degree", each("parallel.ep", [4, 8, 16]), "16"),
    ),
    focus="ep",
)

_FAULTS = Lesson(
    "faults",
    "A slow link or GPU",
    "A small model on 4 ideal GPUs",
    "One slow GPU holds up all four. A slow link costs little while its traffic hides behind "
    "compute, and then it sets the pace.",
    load(_DATA_PARALLEL),
    (
        Control(
            "gpu",
            "Slowdown of GPU 1",
            {"None": {}}
            | {
                f"{times}×": {"faults": [{"kind": "straggler", "rank": 1, "slowdown": times}]}
                for times in (1.25, 1.5, 2, 3)
            },
            "1.5×",
        ),
        Control(
            "link",
            "Speed of GPU 2's link",
            {"100%": {}}
            | {
                share: {"faults": [{"kind": "slow_link", "nic": 2, "bandwidth": share}]}
                for share in ("75%", "50%", "25%", "10%")
            },
            "100%",
        ),
        Control(
            "layout",
            "Layout",
            {
                "Data-parallel": {},
                "Pipeline": {
                    "parallel.pp": 4,
                    "batch.global": 8,
                    "model.layers": 4,
                    "model.profile.output": "25MB",
                },
            },
            "Data-parallel",
            is_slider=False,
        ),
    ),
)

_TAIL = Lesson(
    "tail",
    "RL's tail",
    "GRPO on 2 layers of Llama 3 70B, with 64 log-normal responses of 500 tokens on average",
    "Generation lasts until the longest response ends, and GPUs that finish sooner have nothing "
    "to write. Raise the cap: the mean length stays, but generation grows. Twice the GPUs come "
    "nowhere near halving it.",
    load(
        {
            "model": {"preset": "llama3.1-70b", "layers": 2, "vocab": 8192},
            "cluster": {"preset": "dgx-h100"},
            "batch": {"global": 64, "micro": 4},
            "post_training": {"method": "grpo", "prompt_len": 1000, "responses": {"mean": 500}},
        }
    ),
    (
        Control(
            "cap",
            "Cap on a response, in tokens",
            {f"{n:,}": {"batch.seq_len": 1000 + n} for n in (600, 1000, 1500, 2000, 2500)},
            "2,000",
        ),
        Control("gpus", "GPUs", each("cluster.gpus", [4, 8, 16]), "4"),
        Control(
            "placement",
            "Generate on",
            {
                "Shared GPUs": {},
                "Half of them": {"post_training.staleness": 0},
                "Half, a step ahead": {"post_training.staleness": 1},
            },
            "Shared GPUs",
            is_slider=False,
        ),
    ),
    focus="tail",
    follows=_half_the_gpus_generate,
)

LESSONS = {one.name: one for one in (_BUBBLES, _BUCKETS, _ZERO, _TENSOR, _EXPERTS, _FAULTS, _TAIL)}
