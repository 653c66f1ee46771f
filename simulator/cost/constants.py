"""The constants of the cost model, as read from constants.toml."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T", "Common", "KernelFit", "Software")


@dataclass(frozen=True)
class Common:
    """What holds for every GPU and framework."""

    flash_backward: float  # flash attention's backward time over its forward time
    flash_bytes: float  # that the kernels around that backward move, for each element of a query
    attention_tail: float  # the waves of tiles that attention loses while its last ones finish
    flash_dropout: float  # the time to draw dropout's mask in each pass, over the forward's
    blocking_launches: float  # the host's work for a blocking collective, in kernel launches
    overlapped_launches: float  # the same for one issued together with the kernel beside it
    reserved_sms: float  # for the all-to-alls of a paired pass, whose other kernels use the rest
    gap_s: float  # between one kernel's end and the start of the next, which is already launched
    small_kernel_s: float  # the time of an element-wise kernel beyond that of its bytes
    indexing_s: float  # an SM's further time for each element of a kernel that is not vectorized
    norm: float  # the time of a norm's kernels, over that of streaming their bytes
    strided: float  # the same, for kernels that read slices or transposes
    loss: float  # the same, for softmax over a vocabulary and its casts
    optimizer: float  # the same, for kernels that walk lists of tensors
    uncounted: float  # the bytes of kernels that were not counted, over those of perfect fusion
    roofline_power: float  # a GEMM's time is this norm of its times for arithmetic and for memory
    misaligned_flops: float  # the most FLOP/s of a GEMM with a side that is no multiple of 8
    fp32_gemm: float  # share of the fp32 peak, without tensor cores, that a large GEMM reaches
    ragged_rows: float  # that a grouped GEMM wastes on each expert's last tile, and in starting it
    scan: float  # the time of a chunked scan's products, over that of plain batched GEMMs
    expert_launches: float  # the host's work for each further expert of a loop, in kernel launches
    row_scaled_gemm: float  # the speed of an fp8 GEMM with a scale for each row, over one with one
    softmax_share: float  # of flash attention's time in 16 bits, which fp8 does not shorten
    host_bandwidth: float  # bytes/s that a node's CPUs stream through while they run Adam
    shared_host: float  # what is left of that to several ranks, whose threads cross the sockets
    speed_spread: float  # the standard deviation of speed between GPUs
    power_spread: float  # the same, of the power that they draw for the same work
    pass_s: float  # for which a GPU waits for vLLM's host between two passes
    token_s: float  # the same, for each token that a pass draws


@dataclass(frozen=True)
class KernelFit:
    """How close kernels come to the peaks of one GPU architecture."""

    gemm: float  # share of the peak that a large 16-bit GEMM reaches at the full clock
    gemm_fp8: float  # the same, of the fp8 peak
    gemm_half_depth: float  # the k at which a 16-bit GEMM runs at half speed
    wave_exponent: float  # how much of a part-filled last wave of tiles is lost
    flash2: float  # share of the peak, forward, on long sequences
    flash3: float
    flash_half_width: float  # the head width at which attention runs at half a wide head's speed
    attention_half_length: float  # the sequence length at which attention runs at half speed
    streaming: float  # share of the memory bandwidth that element-wise kernels reach
    overhead_s: float  # added to every GEMM and attention kernel
    # The 16-bit FLOP/s that a watt of its rating feeds at the full clock. With 0, the shares above
    # are those that it sustains.
    flops_per_watt: float = 0
    widest_head: float = 0  # up to which wider heads run faster, if that is beyond 128
    gemm_fp4: float = 0.0  # as `gemm`, of the fp4 peak, where it has one


@dataclass(frozen=True)
class Software:
    """What a framework costs beyond the bare kernels. The factors multiply times."""

    launch_s: float = 0.0  # the host's time for one kernel
    checkpointed: float = 1.0  # the factor on that where Python hooks see each saved tensor
    handover_s: float = 0.0  # the host's time to take over a pipeline transfer
    step_s: float = 0.0  # the host's time between steps, to log and to fetch the next batch
    # A blocking tensor-parallel collective waits for its last member for this share of its own
    # time, for each doubling of the group.
    lateness: float = 0.0
    expert_streams: float = 1  # on which its loop over experts runs their GEMMs side by side
    gemm: float = 1.0
    attention: float = 1.0
    flash2: float = 1.0  # its kernels of that generation, over FlashAttention-2's own
    elementwise: float = 1.0
    experts: float = 1.0  # its grouped GEMMs, over the same products one by one
    softmax: float = 1.0  # the passes over unfused attention's scores


class Entry(NamedTuple):
    """One constant of the file. Those with a prior are fitted to the published runs."""

    value: float
    source: str
    prior: float | None = None
    spread: float | None = None


@dataclass(frozen=True, eq=False)
class Constants:
    """Values by dotted name, such as `gpu.hopper.gemm`."""

    values: Mapping[str, float]

    def replaced(self, values: Mapping[str, float]) -> "Constants":
        """A copy with other values, for a fit to try. Their heirs take them too."""
        heirs = {name: values[origin] for name, origin in ORIGINS.items() if origin in values}
        return Constants({**self.values, **heirs, **values})

    def table(self, kind: type[T], name: str) -> T:
        """One table of the file. What it leaves out takes the class's default."""
        section, _, table = name.partition(".")
        if table and table not in _TABLES[section]:
            raise KeyError(f"{FILE.name} needs a table [{name}], even an empty one")
        own = {n.rpartition(".")[2]: v for n, v in self.values.items() if n.startswith(f"{name}.")}
        return kind(**own)


def _entries(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Entry | str]]:
    """Yield each constant with its entry, or with the name of the constant that it repeats."""
    for name, value in table.items():
        if name == "inherits":
            section, _, parent = value.partition(".")
            inherited = dict(_entries(_TABLES[section][parent])).keys() - table.keys()
            yield from ((prefix + each, f"{value}.{each}") for each in sorted(inherited))
        elif isinstance(value, str):
            yield prefix + name, value
        elif "value" in value:
            yield prefix + name, Entry(**value)
        else:
            yield from _entries(value, f"{prefix}{name}.")


def _origin(name: str) -> str:
    entry = _GIVEN[name]
    return _origin(entry) if isinstance(entry, str) else name


def write_values(values: Mapping[str, float]) -> None:
    """Puts fitted values into constants.toml, and leaves all else in it as it is."""
    lines, table = FILE.read_text(encoding="utf-8").splitlines(keepends=True), ""
    for number, line in enumerate(lines):
        table = line.strip("[]\n") if line.startswith("[") else table
        if value := values.get(f"{table}.{line.partition(' ')[0]}"):
            lines[number] = re.sub(r"value = [^,]+", f"value = {value:.3g}", line)
    FILE.write_text("".join(lines), encoding="utf-8")


FILE = Path(__file__).with_suffix(".toml")
_TABLES = tomllib.loads(FILE.read_text(encoding="utf-8"))
_GIVEN = dict(_entries(_TABLES))
ENTRIES = {name: entry for name, entry in _GIVEN.items() if isinstance(entry, Entry)}
ORIGINS = {name: _origin(name) for name in _GIVEN}  # the entry that gives each constant its value
CONSTANTS = Constants({name: ENTRIES[origin].value for name, origin in ORIGINS.items()})
