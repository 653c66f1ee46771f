"""Recognises our outputs by their form where no ledger lists them.

Python's `write_report` and its like keep no ledger, and nor did release 0.2. Launches and graphs
are made to be edited, and an edit would not show, so they are never recognised.
"""

import gzip
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from simulator.scenario.resolve.calibration import FILE_HEADER

_HEAD_BYTES = 2**14
_VERSION = rb'\{\n  "version": \d+,\n  (?:"release": "[^"]*",\n  )?'
_ROWS = rb'\[\n  \{\n    ".*"step_time_s": .*"fits": |\[\n  \{\n    ".*"fits": .*"step_time_s": '
_FORMS = {
    "summary.json": _VERSION + rb'"name": .*"(\w*step_time_s|goodput)": |' + _ROWS,
    "plan.json": _ROWS,
    "validation.json": _VERSION + rb'"families": .*"median_error": ',
    "trace.json": rb'\{"displayTimeUnit":"ns","otherData":\{"name":.*"gpus":\d+',
    "report.html": rb"<!doctype html>\n.*default-src 'none'; img-src data:; .*--idle: .*--pp: ",
}
# A picture is told by Matplotlib's mark at 150 dots an inch, and by the data written beside it.
_PICTURE = rb"\x89PNG.{,60}Software\0Matplotlib.{,80}pHYs\0\0\x17\x12"
_DATA_OF = {"plan.png": "plan.json", "accuracy.png": "validation.json"}
_RUN = ("timeline", "timeline-detail", "utilization", "memory", "links")
_DATA_OF |= {f"{name}.png": "summary.json" for name in (*_RUN, "progress", "interval", "size")}


def is_recognised(path: Path, is_unlisted: Callable[[Path], bool]) -> bool:
    """Tell whether a file that no ledger lists has the form in which we write one of its name."""
    if path.match("simulated-rank-*.json.gz"):
        from simulator.measured.traces.events import SIMULATED_STEPS

        with suppress(OSError, EOFError, zlib.error), gzip.open(path) as unzipped:
            return f'"name": "{SIMULATED_STEPS}"'.encode() in unzipped.read(_HEAD_BYTES)
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES).replace(b"\r\n", b"\n")
    if path.name in _DATA_OF:
        data = path.with_name(_DATA_OF[path.name])
        is_beside_data = data.is_file() and is_unlisted(data) and is_recognised(data, is_unlisted)
        return is_beside_data and bool(re.match(_PICTURE, head, re.S))
    return bool(re.match(_FORMS.get(path.name, re.escape(FILE_HEADER.encode())), head, re.S))
