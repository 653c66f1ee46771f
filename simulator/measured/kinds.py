"""Tells the kinds of measurement apart by their content."""

import os
import re
from pathlib import Path
from typing import Literal

from simulator.measured.log_lines import lines_of

Kind = Literal["trace", "log", "nccl-tests", "table", "calibration"]

_SEARCHED = 2**24  # characters: a log may open with megabytes of debugging output
_MARKS: dict[Kind, re.Pattern[str]] = {
    "calibration": re.compile(
        r"^(# Factors on predicted times|measurements:\s*$"
        r"|(gemm|attention|elementwise|launch|network): [\d.]+\s*$)"
    ),
    "trace": re.compile(r'"(traceEvents|deviceProperties|distributedInfo)"\s*:|"ph"\s*:\s*"'),
    "table": re.compile(r"(?i:measured\.(step.time|peak.memory|reserved.memory|fits))"),
    "nccl-tests": re.compile(
        r"#\s+(nThread\s+\d|nccl-tests\s+version|Collective\s+test\s+starting)"
        r'|\salgbw\s+busbw\s|"(out_of_place|in_place|nccl_version)"\s*:'
    ),
    "log": re.compile(
        r"time\s+per\s+iteration|using\s+world\s+size:|\[titan\]|\s[tw]ps:\s+\d"
        r"|\*\s+Running\s+training|train_(runtime|s\w+_per_second)|\{['\"]loss['\"]:|\d%\|"
        r'|"current_steps":|global_step/max_steps'
    ),
}


def kind_of(path: Path) -> Kind:
    """Tell what a file holds from the first line that shows it.

    A folder, an archive or a gzip file is a trace. A pipe, which can be read only once, is
    taken for a table of runs, as is a file that shows nothing.
    """
    if os.path.isdir(path) or path.suffix.lower() in (".gz", ".tgz", ".tar"):
        return "trace"
    if os.path.exists(path) and not os.path.isfile(path):
        return "table"
    searched = 0
    for line in lines_of(path):
        if not searched and line.startswith("\x1f\ufffd"):  # gzip's first bytes, decoded
            return "trace"
        for kind, mark in _MARKS.items():
            if mark.search(line):
                return kind
        if (searched := searched + len(line)) > _SEARCHED:
            return "log"  # no table is so large
    return "table"
