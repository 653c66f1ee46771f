"""What a piece of GPU work is, told from its name and arguments."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from schedules.ops import AXES

KERNEL_KINDS = ("gemm", "attention", "elementwise")
KERNEL, COPY, COLLECTIVE = range(3)

_MOST_LETTERS = 200  # of a kernel's name
# Kernels that communicate, by their function's name, and the axis that each library serves.
_EXPERT_LIBRARIES = re.compile(r"(deep|hybrid)_?ep::|ep::int(er|ra)node", re.I)
_LOCAL = re.compile(r"dispatch_layout|permute(_preprocessing)?_kernel")  # these send nothing
_TENSOR_LIBRARIES = re.compile(
    r"userbuffers|multimem_|(one|two)_?shot_?(all_?)?reduce|symmetric_memory|cross_device_reduce",
    re.I,
)
_SHMEM = re.compile(r"(nv|roc)shmem", re.I)
_COMMUNICATES = re.compile(r"(n|r|ms)ccl|all_?(reduce|gather|to_?all)|reduce_?scatter", re.I)
_POINTWISE = re.compile(
    r"^triton_(poi|red|per|for)"
)  # these are named after every op that they fuse
_ATTENTION = re.compile(r"flash|fmha|sdpa|attn|attention", re.I)
_GEMM = re.compile(
    r"(?<!fb)gemm|gemv|nvjet|cutlass|cublas|Cijk_|xmma|matmul|^triton_(tem|mm)|fprop|[dw]grad|convolve"
    r"|(?<![a-z])bmm_",
    re.I,
)
_KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
# Words in the descriptions that Megatron and PyTorch's device mesh give their groups.
_AXIS_WORDS = {
    "dp": r"data|(?<![a-z])(dp|e?fsdp|batch)",
    "tp": r"tensor|(?<![a-z])e?tp",
    "cp": r"context|(?<![a-z])cp",
    "ep": r"expert|(?<![a-z])ep",
    "pp": r"pipe|embedding|(?<![a-z])pp",
}
_ELEMENT_BYTES = {"double": 8, "long": 8, "long int": 8, "float": 4, "int": 4}
_ELEMENT_BYTES |= {"half": 2, "bfloat16": 2, "byte": 1, "char": 1, "unsigned char": 1, "bool": 1}


class Collective(NamedTuple):
    """A collective, a send or a receive. What the trace does not say is empty."""

    kind: str
    axis: str
    size_bytes: float | None = None  # the whole buffer
    group: tuple[str, str] = ("", "")  # its name and its ranks, as the trace spells them
    group_size: int | None = None


class Label(NamedTuple):
    """What the events of one kernel have in common."""

    name: str
    work: int  # KERNEL, COPY or COLLECTIVE
    shares: tuple[float, ...] = (0, 0, 0)  # of a kernel's time, by KERNEL_KINDS
    collective: Collective | None = None


def label_of(category: str, name: str, args: Mapping[str, Any]) -> Label:
    """The label of a kernel, a copy or a memset."""
    label = _by_name(category, name)
    if label.collective:
        return label._replace(collective=described(name, args))
    if shares := args.get("shares"):  # a simulated op stands for several kernels
        gemm, attention, elementwise = (min(max(float(each), 0), 1) for each in shares)
        return label._replace(shares=(gemm, attention, elementwise))
    return label


@lru_cache(4096)
def _by_name(category: str, name: str) -> Label:
    shown = name[:_MOST_LETTERS]
    if category != "kernel":
        return Label(shown, COPY)
    if _communicates(name):
        return Label(shown, COLLECTIVE, collective=Collective("other", "dp"))
    if _POINTWISE.search(name) or not (_ATTENTION.search(name) or _GEMM.search(name)):
        return Label(shown, KERNEL, (0, 0, 1))
    return Label(shown, KERNEL, (0, 1, 0) if _ATTENTION.search(name) else (1, 0, 0))


def _function(name: str) -> str:
    """Take a kernel's name without its template's and its own arguments."""
    return re.split(r"[<(]", name.replace("(anonymous namespace)", ""), maxsplit=1)[0]


def _communicates(name: str) -> bool:
    function = _function(name)
    if name.startswith("triton_") or _LOCAL.search(function):
        return False
    if any(each.search(function) for each in (_EXPERT_LIBRARIES, _TENSOR_LIBRARIES, _SHMEM)):
        return True
    # A GEMM that gathers its own input still computes.
    is_named = _COMMUNICATES.search(function) and not _GEMM.search(function)
    return bool(is_named or re.search(r"[nr]ccl(Dev|Work|Coll)", name))


def _usual_axis(name: str, kind: str) -> str:
    """Guess the axis of a collective whose group has no description."""
    function = _function(name)
    if name[-3:] in [f"_{axis}" for axis in AXES]:
        return name[-2:]
    if _TENSOR_LIBRARIES.search(function):
        return "tp"
    if kind == "all_to_all" or (_SHMEM.search(function) and kind in ("other", "send_recv")):
        return "ep"
    return "pp" if kind == "send_recv" else "dp"


def described_axis(words: str) -> str:
    """The axis that a group's description names, or nothing."""
    return next((axis for axis, word in _AXIS_WORDS.items() if re.search(word, words.lower())), "")


def described(name: str, args: Mapping[str, Any]) -> Collective:
    """The collective of a kernel, a `record_param_comms` operator or an `nccl:` annotation."""
    kind = _kind(str(args.get("Collective name", name)))
    axis = described_axis(str(args.get("Process Group Description", ""))) or _usual_axis(name, kind)
    group = str(args.get("Process Group Name", "")), str(args.get("Process Group Ranks", ""))
    size = args.get("Group size")
    return Collective(kind, axis, _size_bytes(kind, args), group, int(size) if size else None)


def _kind(name: str) -> str:
    function = _function(name)
    letters = re.sub(r"[^a-z]", "", function.lower())
    if _EXPERT_LIBRARIES.search(function):
        return "all_to_all"
    if "userbuffers_fp16_sum" in function:
        suffixes = {"_rs": "reduce_scatter", "_ag": "all_gather"}
        return next((kind for mark, kind in suffixes.items() if mark in function), "all_reduce")
    if "cross_device_reduce" in function:
        return "all_reduce"
    other = "send_recv" if "send" in letters or "recv" in letters else "other"
    return next((kind for kind in _KINDS if kind.replace("_", "") in letters), other)


def _size_bytes(kind: str, args: Mapping[str, Any]) -> float | None:
    if "bytes" in args:
        return float(args["bytes"])
    if "In msg nelems" in args:
        count, dtype = max(args["In msg nelems"], args.get("Out msg nelems", 0)), args.get("dtype")
    elif args.get("Input Dims") and args.get("Input type") and kind != "all_gather":
        dims, dtype = args["Input Dims"][0], args["Input type"][0]
        if not all(isinstance(each, int) for each in dims):
            return None
        count = math.prod(dims)
    else:
        return None
    dtype = str(dtype).lower().removeprefix("c10::")
    each = 1 if dtype.startswith("float8") else _ELEMENT_BYTES.get(dtype)
    return float(count) * each if each else None
