"""Reads the output of nccl-tests: its tables, old and new, and its JSON.

Only numbers and known names leave the file, which may hold a whole environment. The tables of
11, 12 and 13 columns were checked against real output; the JSON and other columns were not. Output
from before mid-2025 does not name its collective, so the columns decide.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from simulator.errors import refuse_file
from simulator.measured.log_lines import NUMBER, lines_of
from simulator.scenario.read.files import read_json

MAX_JSON_BYTES = 2**24
# The name of each program without underscores, and ours for its collective.
_PROGRAMS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "sendrecv": "send_recv",
    **{name: name for name in ("broadcast", "reduce", "gather", "scatter", "hypercube")},
}
_PROGRAM = re.compile(r"\b([a-z_]{1,20})_perf")
_START = re.compile(r"#\s*(nThread\s|Collective\s+test\s+starting)")
_RANK = re.compile(
    r"#\s*Rank\s+(\d{1,9})\s+(?:Group\s+(\d{1,9})\s+)?Pid\s+\d+\s+on\s+(\S+)\s+device"
)
# The model in a device's name, as in "NVIDIA A100-SXM4-80GB" or "GeForce RTX 4090".
_CHIP = re.compile(r"\b(rtx ?\d{4}|(?:g?[abhltv]|mi)\d{1,4}[a-z]?)\b")
_FORMS = {"pcie": "PCIe", "sxm": "SXM"}
_ROW = re.compile(
    r"(?<![\w.])(\d{1,15})\s+(\d{1,15})\s+(u?int\d+|half|float|double|bfloat16|f8e\dm\d)\s+"
    r"(?:([a-z]+)\s+)?(.*)"
)
_ELEMENT_BYTES = {"half": 2, "bfloat16": 2, "float": 4, "int32": 4, "uint32": 4}
_ELEMENT_BYTES |= {"double": 8, "int64": 8, "uint64": 8}  # the others have one
_LEAST_PRECISE_RATE = 1.0  # GB/s, printed with two decimals
_FAILURE = re.compile(r"Test\s+(NCCL\s+|CUDA\s+)?failure")


@dataclass(frozen=True)
class NcclTest:
    """One run of one program of nccl-tests."""

    kinds: tuple[str, ...]  # the collective; several, if the output does not tell them apart
    ranks_per_host: tuple[int, ...]
    times_s: tuple[tuple[int, float], ...]  # the whole buffer's bytes, and the out-of-place time
    notes: tuple[str, ...]
    gpus: tuple[tuple[str, str], ...] = ()  # each model that it names, and PCIe or SXM if it says


class _Row(NamedTuple):
    size_bytes: int
    count_bytes: int  # less than the size, if the buffer is split among the ranks
    reduces: bool
    has_root: bool
    time_s: float
    bus_ratio: float  # busbw over algbw, or 0 if they have too few digits
    checked: tuple[bool, bool]  # whether the values were, out of place and in place
    is_wrong: bool


@dataclass
class _Draft:
    """What has been seen of one test."""

    program: str | None = None
    ranks: dict[int, tuple[str, str]] = field(default_factory=dict)  # the group and host of each
    devices: set[str] = field(default_factory=set)  # their names
    heading: list[str] = field(default_factory=list)
    rows: list[_Row] = field(default_factory=list)
    unread: int = 0
    failed: bool = False


def read_nccl_tests(path: Path) -> list[NcclTest]:
    """Read every test in a file that timed at least one size."""
    first = next((line.strip() for line in lines_of(path) if line.strip()), "")
    drafts = [_from_json(path)] if first.startswith("{") else list(_from_text(lines_of(path)))
    timed = [draft for draft in drafts if draft.rows]
    if not timed:
        if any(draft.failed for draft in drafts):
            cause = "is of a run of nccl-tests that failed before it timed any size"
            raise refuse_file(path, cause, "run it again with NCCL_DEBUG=WARN to see why")
        fix = "give the whole output of a program such as all_reduce_perf, with its heading"
        raise refuse_file(path, "has no timings from nccl-tests", fix)
    lost = sum(draft.failed for draft in drafts if not draft.rows)
    notes = [f"{lost} of the file's tests failed before timing any size"] if lost else []
    return [_finished(draft, path, notes) for draft in timed]


def _from_text(lines: Iterable[str]) -> Iterator[_Draft]:
    draft = _Draft()
    for line in lines:
        if _START.search(line):
            if draft.ranks or draft.heading or draft.failed:
                yield draft
                draft = _Draft()
            draft.program = _program(line) or draft.program
        elif found := _RANK.search(line):
            draft.ranks[int(found[1])] = found[2] or "0", found[3]
            draft.devices.add(line[found.end() :].partition("]")[2][:60])
        elif "algbw" in line and {"size", "type", "algbw"} <= set(words := line.split()):
            draft.heading = words
        elif draft.heading and (found := _ROW.search(line)):
            if int(found[1]):  # sizes below one element a rank are rounded down to nothing
                row = _text_row(found, draft.heading)
                draft.rows += [row] if row else []
                draft.unread += not row
        elif _FAILURE.search(line):
            draft.failed = True
    yield draft


def _text_row(found: re.Match[str], heading: list[str]) -> _Row | None:
    """Name a row's cells by the heading. The cell under `redop` may be blank."""
    names = [name for name in heading[heading.index("type") + 1 :] if name != "redop"]
    pairs = list(zip(names, found[5].split()))
    cells = dict(reversed(pairs))  # the first of each name is out of place
    if not re.fullmatch(NUMBER, cells.get("busbw", "")):  # other output broke into the row
        return None
    checks = [cell for name, cell in pairs if name in ("#wrong", "error")] + ["N/A", "N/A"]
    size_bytes = int(found[1])
    if not (time_s := _time_s(size_bytes, cells.get("time"), cells.get("algbw"))):
        return None
    return _Row(
        size_bytes,
        int(found[2]) * _ELEMENT_BYTES.get(found[3], 1),
        found[4] not in (None, "none"),
        cells.get("root", "-1") != "-1",
        time_s,
        _ratio(cells["busbw"], cells.get("algbw")),
        (checks[0] != "N/A", checks[1] != "N/A"),
        "#wrong" in names and not set(checks) <= {"0", "N/A"},
    )


def _time_s(size_bytes: int, time_us: object, gigabytes_per_s: object) -> float | None:
    """With `-C` the time is the CPU's, and the collective's follows from the bandwidth."""
    if time_us is not None:
        return _number(time_us) / 1e6
    rate = _number(gigabytes_per_s)
    return size_bytes / rate / 1e9 if rate >= _LEAST_PRECISE_RATE else None


def _ratio(bus_rate: object, rate: object) -> float:
    return _number(bus_rate) / _number(rate) if _number(rate) >= _LEAST_PRECISE_RATE else 0


def _number(cell: object) -> float:
    return float(str(cell)) if re.fullmatch(NUMBER, str(cell)) else 0


def _from_json(path: Path) -> _Draft:
    data = read_json(path, MAX_JSON_BYTES)
    try:
        draft = _Draft(_program(" ".join(data.get("args", [])[:1])))
        for rank, device in enumerate(data.get("config", data).get("devices", [])):
            draft.ranks[rank] = str(device.get("group", 0)), str(device["hostname"])
            draft.devices.add(str(device.get("device_info", ""))[:60])
        for result in data["results"]:
            if int(result["size"]):
                row = _json_row(result)
                draft.rows += [row] if row else []
                draft.unread += not row
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        fix = "give the file that its -J option writes, or its printed output"
        raise refuse_file(path, "is JSON, but not in the form of nccl-tests", fix) from None
    return draft


def _json_row(result: dict[str, Any]) -> _Row | None:
    halves = [result.get(half) or {} for half in ("out_of_place", "in_place")]
    size_bytes, timed = int(result["size"]), halves[0] or halves[1]
    wrong = [half.get("nwrong") for half in halves]
    if not (time_s := _time_s(size_bytes, timed.get("time"), timed.get("alg_bw"))):
        return None
    return _Row(
        size_bytes,
        int(result["count"]) * _ELEMENT_BYTES.get(result["type"], 1),
        result.get("redop") not in (None, "", "none"),
        int(result.get("root", -1)) >= 0,
        time_s,
        _ratio(timed.get("bus_bw"), timed.get("alg_bw")),
        (wrong[0] is not None, wrong[1] is not None),
        any(isinstance(count, int | float) and count > 0 for count in wrong),
    )


def _program(text: str) -> str | None:
    found = _PROGRAM.search(text)
    return _PROGRAMS.get(found[1].replace("_", ""), "another collective") if found else None


def _finished(draft: _Draft, path: Path, file_notes: list[str]) -> NcclTest:
    if not draft.ranks or max(draft.ranks) >= len(draft.ranks):
        cause = "lacks some or all of the Rank lines, which say on which GPUs the test ran"
        raise refuse_file(path, cause, "give the whole output")
    hosts = Counter(host for group, host in draft.ranks.values() if group == draft.ranks[0][0])
    doubts = {
        "several groups ran at once, but the first is predicted as if it ran alone": (
            hosts.total() < len(draft.ranks)
        ),
        f"{draft.unread} of a test's rows are broken or too imprecise, and left out": draft.unread,
        "a test failed part of the way through": draft.failed,
        "a test found wrong values": any(row.is_wrong for row in draft.rows),
    }
    kinds = (draft.program,) if draft.program else _likely_kinds(draft, hosts.total())
    return NcclTest(
        kinds,
        tuple(hosts.values()),
        tuple((row.size_bytes, row.time_s) for row in draft.rows),
        (*file_notes, *(note for note, holds in doubts.items() if holds)),
        tuple(sorted({gpu for name in draft.devices if (gpu := _gpu(name.lower()))})),
    )


def _gpu(name: str) -> tuple[str, str] | None:
    form = next((form for word, form in _FORMS.items() if word in name), "")
    return (found[1].replace(" ", ""), form) if (found := _CHIP.search(name)) else None


def _likely_kinds(draft: _Draft, ranks: int) -> tuple[str, ...]:
    """Output from before mid-2025 does not name its collective, but its columns narrow it down."""
    row = max(draft.rows)
    # An all-to-all and a send cannot run in place, so that half is never checked.
    exchanges = row.checked == (True, False)
    if row.size_bytes == row.count_bytes:
        if row.has_root:
            return ("reduce",) if row.reduces else ("broadcast",)
        if exchanges or not row.reduces:
            return ("send_recv",)
        if row.checked[1] or row.bus_ratio > 1.1:
            return ("all_reduce",)
        return ("send_recv",) if ranks > 2 and row.bus_ratio else ("all_reduce", "send_recv")
    if row.has_root:
        return ("gather", "scatter")
    if exchanges:
        return ("all_to_all",)
    if row.reduces:
        return ("reduce_scatter",)
    if row.checked[1] or (draft.heading and "redop" not in draft.heading):
        return ("all_gather",)
    return ("all_gather", "all_to_all")
