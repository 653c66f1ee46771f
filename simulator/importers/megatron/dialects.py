"""Programs that take Megatron's flags, but have flags and defaults of their own.

A launch is translated to Megatron-LM's flags before it is read.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from simulator.importers.flags import Flags, Launch
from simulator.importers.megatron.foreign import is_foreign


@dataclass(frozen=True)
class Dialect:
    """How one program's flags differ from Megatron-LM's."""

    name: str
    telling: str = "(?!)"  # flags that no other program has
    renamed: Mapping[str, str] = field(default_factory=dict)  # its flags, and Megatron-LM's
    defaults: str = ""  # Megatron-LM's flags that it implies, as `name` or `name=value`
    harmless: str = "(?!)"  # its flags that have no bearing on a step
    # Keys that are gaps unless a flag settles them, because its default is not known.
    unsure: tuple[str, ...] = ()


MEGATRON_LM = Dialect("Megatron")
# Its defaults are those of megatron/arguments.py in deepspeedai/Megatron-DeepSpeed.
MEGATRON_DEEPSPEED = Dialect(
    "Megatron-DeepSpeed",
    telling=r"deepspeed(-.*)?|zero-stage|ds-.*|moe-expert-parallel-size|expert-interval",
    renamed={
        "moe-expert-parallel-size": "expert-model-parallel-size",
        "topk": "moe-router-topk",
        "num-key-value-heads": "num-query-groups",
        "ds-sequence-parallel-size": "context-parallel-size",
        "moe-train-capacity-factor": "moe-expert-capacity-factor",
        "checkpoint-num-layers": "recompute-num-layers",
        "cpu-optimizer": "optimizer-cpu-offload",
        **dict.fromkeys(
            ("use-flash-attn-v1", "use-flash-attn-v2", "use-flash-attn-triton"), "use-flash-attn"
        ),
    },
    defaults="moe-router-topk=1 expert-interval=2 moe-token-dispatcher-type=alltoall"
    " moe-expert-capacity-factor=1 moe-pad-expert-input-to-capacity cp-comm-type=a2a"
    " recompute-method=uniform transformer-impl=local",
    harmless=r"deepspeed-activation-checkpointing|no-pipeline-parallel|create-moe-param-group"
    r"|moe-(eval-capacity-factor|min-capacity)|num-(gpus|nodes)",
)
# From MegatronArguments in ms-swift 4.6. It takes the dtype and the dropout from the checkpoint,
# where they are nearly always bf16 and none.
MS_SWIFT = Dialect(
    "ms-swift",
    telling=r"tuner-type|train-type|mcore-model|(load|save)-safetensors|padding-free",
    renamed={
        "train-type": "tuner-type",
        "max-length": "seq-length",
        "packing-length": "seq-length",
        "microbatch-group-size-per-vp-stage": "microbatch-group-size-per-virtual-pipeline-stage",
    },
    defaults="bf16 use-distributed-optimizer micro-batch-size=1 global-batch-size=16"
    " recompute-granularity=selective attention-backend=flash hidden-dropout=0"
    " attention-dropout=0 moe-token-dispatcher-type=alltoall expert-tensor-parallel-size=1",
    harmless=r"(val-|cached-)?dataset.*|split-dataset-ratio|dataloader-.*|model-(author|name|type)|mcore-.*"
    r"|output-dir|(num-train|max)-epochs|logging-steps|report-to|swanlab-.*|system|template|use-hf"
    r"|merge-lora|lora-alpha|use-rslora|ddp-(timeout|backend)|truncation-strategy|streaming"
    r"|attention-softmax-in-fp32|add-version|lazy-tokenize",
)
# It forces bf16 and the distributed optimizer (megatron_utils/arguments.py in THUDM/slime).
SLIME = Dialect(
    "slime",
    telling=r"actor-num-(nodes|gpus-per-node)|rollout-.*|num-rollout|sglang-.*|prompt-data",
    renamed={"actor-num-nodes": "nnodes", "actor-num-gpus-per-node": "nproc-per-node"},
    defaults="bf16 use-distributed-optimizer micro-batch-size=1",
    harmless=r"hf-checkpoint|ref-load|prompt-data|(input|label)-key|apply-chat-template|address"
    r"|runtime-env-json|num-(epoch|rollout)|rollout-(shuffle|function-path|batch-size)|loss-type"
    r"|debug-train-only|disable-compute-advantages-and-returns|attention-softmax-in-fp32",
    unsure=("batch.global",),
)
UNKNOWN = Dialect(
    "this launcher",
    unsure=(
        *("batch.global", "parallel.zero", "parallel.sequence_parallel", "parallel.expert_tp"),
        *("training.precision", "training.recompute", "training.dropout", "training.dispatcher"),
    ),
)
MODEL_DEFAULTS = (
    *("model.kv_heads", "model.gated_mlp", "model.ffn_hidden", "model.tied_embeddings"),
    *("model.mlp_bias", "model.norm", "model.rotary"),
)
# A config may give any of these under a name of its own, or in a file that it extends.
UNKNOWN_CONFIG = Dialect(
    "this config's program",
    unsure=(
        *UNKNOWN.unsure,
        *MODEL_DEFAULTS,
        *("parallel.tp", "parallel.cp", "parallel.pp", "parallel.ep", "training.overlap.dp"),
    ),
)

# Options that a YAML file or a wrapper turns off by their own name, and the flags that do so.
_OPPOSITES = {
    "add-bias-linear": "disable-bias-linear",
    "add-position-embedding": "no-position-embedding",
    "overlap-p2p-comm": "no-overlap-p2p-communication",
    "share-embeddings-and-output-weights": "untie-embeddings-and-output-weights",
}
_SHAPE = ("hidden-size", "num-attention-heads")
_TRUE, _FALSE = ("true", "yes"), ("false", "no")
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": ""}


def entry_script(launch: Launch) -> str:
    """The file name of the Python program that the command runs, if it shows one."""
    names = [word.rpartition("/")[2] for word in launch.words if word.endswith(".py")]
    return names[0] if names else ""


def dialect_of(launch: Launch) -> Dialect:
    """Which program reads the launch's flags."""
    given, entry = launch.flags.given, entry_script(launch)
    if re.search(r"(^|[ /])(megatron|swift)[ /](pt|sft|rlhf)\b", " ".join(launch.words[:40])):
        return MS_SWIFT
    is_config = is_foreign(launch.document) or "yaml-cfg" in given
    for dialect in (MS_SWIFT,) if is_config else (MS_SWIFT, SLIME, MEGATRON_DEEPSPEED):
        if any(re.fullmatch(dialect.telling, name) for name in given if _is_set(launch, name)):
            return dialect
    if is_config:
        return UNKNOWN_CONFIG
    if entry.startswith("pretrain_") or not launch.command:
        return MEGATRON_LM
    # Megatron-LM's own parser needs the model's shape, and takes no `true` after a switch.
    is_parsed = all(name in given for name in _SHAPE) and not any(map(_truth, given.values()))
    return MEGATRON_LM if is_parsed else UNKNOWN


def _is_set(launch: Launch, name: str) -> bool:
    return launch.document is None or _truth(launch.flags.given[name]) not in _FALSE


def _truth(words: list[str]) -> str:
    word = "".join(words[:1]).lower()
    return word if word in _TRUE + _FALSE else ""


def translate(flags: Flags, dialect: Dialect) -> dict[str, str]:
    """Rewrite the flags as Megatron-LM's. Return how each changed one was written, or ""."""
    given, written = flags.given, {}
    for own, name in dialect.renamed.items():
        if own in given:
            given[name], written[name] = given.pop(own), own
            flags.lines[name] = flags.lines.get(own, 0)
            if own in flags.joined:
                flags.joined.add(name)
    turned_off = {name for name, words in given.items() if _truth(words) in _FALSE}
    implied = dict(each.partition("=")[::2] for each in dialect.defaults.split())
    if dialect is MS_SWIFT:
        _swift(given, implied)
    elif dialect is MEGATRON_DEEPSPEED:
        _deepspeed(given, implied, written)
    if "fp16" in given.keys() - turned_off:
        implied.pop("bf16", None)
    for name, value in implied.items():
        if name not in given:
            given[name], written[name] = value.split(), ""
    for name in sorted(turned_off):
        del given[name]
        if name in _OPPOSITES:
            given[_OPPOSITES[name]], written[_OPPOSITES[name]] = [], name
        elif name.endswith(("-fusion", "-gemm")):  # which is simulated as on
            given[f"no-{name}"] = []
        else:
            written[name] = f"{name} false"
    return written


def _swift(given: dict[str, list[str]], implied: dict[str, str]) -> None:
    if (dtype := "".join(given.get("torch-dtype", ()))) in _DTYPES:
        del implied["bf16"], given["torch-dtype"]
        implied |= {_DTYPES[dtype]: ""} if _DTYPES[dtype] else {}
    if given.get("recompute-granularity") == ["none"]:
        given["recompute-granularity"] = [""]
    if (backend := "".join(given.get("attention-backend", ()))).startswith("flash_"):
        given["attention-backend"], given["flash-attention-version"] = ["flash"], [backend[6:]]
    if _truth(given.get("moe-enable-deepep", [])) in _TRUE:
        implied["moe-token-dispatcher-type"] = "flex"


def _deepspeed(
    given: dict[str, list[str]], implied: dict[str, str], written: dict[str, str]
) -> None:
    if given.get("num-experts") == ["1"]:  # its way to say that there are none
        given["num-experts"] = ["0"]
    if written.get("num-query-groups"):
        implied["group-query-attention"] = ""
    if given.pop("enable-expert-tensor-parallelism", None) is None:
        implied["expert-tensor-parallel-size"] = "1"
    if given.pop("disable-moe-token-dropping", None) is not None:
        given.pop("moe-expert-capacity-factor", None)
        del implied["moe-expert-capacity-factor"]
    if given.get("mlp-type") == ["standard"]:
        del given["mlp-type"]
