"""What benchmarks/bench.py times, and the targets."""

from typing import NamedTuple


class Case(NamedTuple):
    """A command, with its target. By default it must only be no slower than the release."""

    name: str
    arguments: str  # of clustersim, or `-c` and Python code
    faster: float = 1  # times the baseline's speed, at least
    memory: float | None = None  # times the baseline's memory, at most
    most_mb: float | None = None
    even: str | None = None  # the same job without its unevenness is the baseline, not the release
    proven: bool = False  # a plan's winner must be


class Growth(NamedTuple):
    """A command that runs at its size, and at ten times that."""

    name: str
    arguments: str  # with {} for the size
    size: int


MOST_GROWTH = 12  # times the time and the memory

_OPEN = "--set parallel=null --set training=null --set batch.micro=null --set reliability=null"
_JITTER = "--set 'faults={kind: jitter, sigma: 2%}'"

TARGETS = (
    Case(
        "qwen3-235b, uneven routing",
        "run qwen3-235b --set model.routing.spread=0.3",
        faster=0.1,
        most_mb=2000,
        even="run qwen3-235b",
    ),
    Case("llama3-405b, 16,384 GPUs with jitter", f"run llama3-405b {_JITTER}", faster=3),
    Case(
        "llama3-405b, 131,072 GPUs",
        "run llama3-405b --set cluster.gpus=131072 --set batch.global=16384",
        faster=5,
        memory=0.5,
    ),
    Case(
        "plan, Llama 3 70B on 512 H100s",
        f"plan llama3-405b {_OPEN} --set model=llama3.1-70b --set cluster.fabric=null"
        " --set cluster.gpus=512 --set batch.global=512 --json",
        faster=4,
        proven=True,
    ),
    Case("deepseek-v3 --what-if", "run deepseek-v3 --what-if", faster=2),
    Case(
        "olmo-7b, FSDP with 4,096 microbatches", "run olmo-7b --set batch.global=2097152", faster=4
    ),
    Case("gpt-1t", "run gpt-1t", faster=1.5),
    Case("classroom", "run classroom-1f1b", faster=1.5),
)

OTHERS = (
    Case("help", "--help"),
    Case("gpt3-175b", "run gpt3-175b"),
    Case("llama3-405b", "run llama3-405b"),
    Case(
        "llama3-405b, 1,024 GPUs unfolded",
        "run llama3-405b --set cluster.gpus=1024 --set batch.global=128 --no-fold",
    ),
    Case(
        "llama3-405b, 1,024 GPUs with jitter",
        f"run llama3-405b --set cluster.gpus=1024 --set batch.global=128 {_JITTER}",
    ),
    Case(
        "llama3-405b, a straggler",
        "run llama3-405b --set 'faults={kind: straggler, rank: 77, slowdown: 1.5}'",
    ),
    Case("llama3-405b, 200 trials of 54 days", "goodput llama3-405b"),
    Case(
        "long-tailed documents, 1,024 GPUs",
        "run long-documents --set model=llama3.1-70b --set cluster.gpus=1024 --set parallel.pp=4"
        " --set batch.global=256",
    ),
    Case("grpo-qwen3-8b", "run grpo-qwen3-8b"),
    Case(
        "GRPO, 8,192 responses on 256 GPUs",
        "run grpo-qwen3-8b --set model=qwen3-32b --set cluster.gpus=256 --set parallel.tp=4"
        " --set parallel.pp=2 --set batch.global=8192 --set batch.seq_len=16384"
        " --set post_training.responses.mean=3000 --set post_training.update_batch=512",
    ),
    Case("a recording, 4,096 GPUs", "run {recorded} --set cluster.gpus=4096"),
    Case("deepseek-v3", "run deepseek-v3"),
    Case("deepseek-v3, skew 1.5", "run deepseek-v3 --set model.routing.skew=1.5"),
    Case(
        "all-to-all, 1,024 GPUs", "collective all_to_all --cluster dgx-h100 --gpus 1024 --size 1GiB"
    ),
    Case(
        "all-to-all, 16,384 GPUs",
        "collective all_to_all --cluster dgx-h100 --gpus 16384 --size 1GiB",
    ),
    *(
        Case(
            f"llama3-405b on {name}",
            f"run llama3-405b --set cluster.fabric.kind={fabric}"
            " --set cluster.fabric.nodes_per_leaf=null --set cluster.fabric.nodes_per_pod=null"
            " --set cluster.fabric.oversubscription=null",
        )
        for name, fabric in (
            ("rail-only", "rail-only"),
            ("a dragonfly", "dragonfly"),
            ("a dragonfly+", "dragonfly+"),
            (
                "8 planes",
                "rail --set cluster.fabric.planes=8 --set cluster.fabric.switch_ports=512",
            ),
        )
    ),
    Case(
        "gpt3-175b, 1,024 GPUs under ECMP",
        "run gpt3-175b --set cluster.gpus=1024 --set batch.global=1024"
        " --set cluster.fabric.kind=fat-tree --set cluster.fabric.routing=ecmp",
    ),
    Case(
        "4,032 concurrent sends under ECMP",
        "-c 'from benchmarks.packets import many_sends; many_sends()'",
    ),
    Case(
        "schedule: auto, 16 ranks and 64 microbatches",
        "run classroom-interleaved --set cluster.gpus=16 --set batch.global=64"
        " --set model.layers=32 --set model.profile.backward_input=0.6ms"
        " --set model.profile.backward_weight=0.35ms --set parallel.pp=16"
        " --set parallel.virtual_stages=null --set parallel.schedule=auto"
        " --set parallel.memory_limit=12GB",
    ),
    Case("plan, Llama 3 405B on 16,384 H100s", f"plan llama3-405b {_OPEN}"),
    Case(
        "sweep, 100 points of gpt3-175b",
        "sweep gpt3-175b --vary cluster.nic_bandwidth=25Gb/s,50Gb/s,100Gb/s,200Gb/s,400Gb/s"
        " --vary parallel.virtual_stages=1,2,3,4,6 --vary batch.micro=1,2"
        " --vary training.recompute=selective,full",
    ),
)

# Without jitter, folding leaves as many ranks at both sizes.
GROWTHS = (
    Growth("ranks", "run gpt3-175b --set cluster.gpus={0} --set batch.global={0}", 8192),
    Growth(
        "ranks, with jitter",
        "run gpt3-175b --set cluster.gpus={0} --set batch.global={0}"
        " --set 'faults={{kind: jitter, sigma: 2%}}'",
        512,
    ),
    Growth("microbatches", "run gpt3-175b --set batch.global={}", 512),
    Growth("experts", "run qwen3-235b --set model.experts={} --set model.routing.spread=0.3", 128),
    Growth("documents", "run long-documents --set batch.global={}", 32),
    Growth("layers", "run gpt3-175b --set model.layers={}", 960),
    Growth("layers under FSDP", "run olmo-7b --set model.layers={}", 320),
    Growth("steps", "run gpt3-175b --set steps={}", 10),
)
