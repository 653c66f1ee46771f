"""The events of a trace file, parsed piece by piece so that the file is never held whole."""

import codecs
import gzip
import zlib
from collections.abc import Callable, Iterator
from itertools import tee
from pathlib import Path
from typing import Any

import ijson

from simulator.errors import ScenarioError, refuse_file
from simulator.scenario.read.files import unreadable

MAX_TRACE_BYTES = 4 * 10**9  # of one file, after decompression
_PIECE_BYTES = 2**16
_GZIP = b"\x1f\x8b"
# The profiler leaves control characters in names as they are, which JSON forbids.
_NO_CONTROLS = bytes.maketrans(bytes(range(32)), b" " * 32)
_TOO_DEEP = "[" * 100  # ijson's memory grows with the square of the depth
_EXPORT = "export it again with torch.profiler's export_chrome_trace"


def refusal(path: Path | str, cause: str, fix: str = _EXPORT) -> ScenarioError:
    """The error for a file that is not a usable trace."""
    return refuse_file(path, cause, fix)


def read_events(
    path: Path, take: Callable[[Any], None], progress: Callable[[float], None]
) -> dict[str, Any]:
    """Pass each event to `take`, and return the header's `distributedInfo`.

    Nothing else of the header is kept: it may hold the user's environment.
    """
    header: Iterator[bytes] = _pieces(path, lambda done: None)
    body = _pieces(path, progress)
    if not path.is_file():  # a pipe can be read only once
        header, body = tee(body)
    distributed = next(_items(path, header, "distributedInfo"), None)
    del header  # or `tee` would keep the rest of the file for it
    for event in _items(path, body, "traceEvents.item"):
        take(event)
    return distributed if isinstance(distributed, dict) else {}


def _items(path: Path, pieces: Iterator[bytes], prefix: str) -> Iterator[Any]:
    """The values at one place in the JSON. Fractions are `Decimal`, or large ids would overflow."""
    has_ended = False

    def cleaned() -> Iterator[bytes]:
        nonlocal has_ended
        for text in codecs.iterdecode(pieces, "utf-8-sig", "replace"):
            if _TOO_DEEP in text:
                raise ijson.JSONError
            yield text.encode().translate(_NO_CONTROLS)
        has_ended = True

    try:
        yield from ijson.items(ijson.from_iter(cleaned()), prefix)
    except (ijson.JSONError, UnicodeError, ArithmeticError):
        if has_ended:
            raise _cut_short(path) from None
        fix = "give a file from torch.profiler; a training log goes to `clustersim diff`"
        cause = "is not valid JSON, which has no NaN, Infinity, comments or trailing commas"
        raise refusal(path, cause, fix) from None


def _pieces(path: Path, progress: Callable[[float], None]) -> Iterator[bytes]:
    try:
        with path.open("rb") as raw:
            size_bytes = max(path.stat().st_size, 1)
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP) else raw
            read_bytes = 0
            while piece := file.read(_PIECE_BYTES):
                if (read_bytes := read_bytes + len(piece)) > MAX_TRACE_BYTES:
                    cause = f"is over the limit of {MAX_TRACE_BYTES / 1e9:g} GB of JSON"
                    raise refusal(path, cause, "profile fewer steps, or turn off with_stack")
                yield piece
                progress(min(raw.tell() / size_bytes, 1) if raw.seekable() else 0)
            if not read_bytes:
                raise refusal(path, "is empty")
    except EOFError:
        raise _cut_short(path) from None
    except (gzip.BadGzipFile, zlib.error):
        raise refusal(path, "is a damaged gzip file", "copy it again") from None
    except OSError as error:
        raise unreadable(path, error) from None


def _cut_short(path: Path) -> ScenarioError:
    return refusal(path, "is cut short", "copy it again, or let the profiler finish writing it")
