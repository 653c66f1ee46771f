"""The events of a trace file, parsed piece by piece so that the file is never held whole."""

import codecs
import gzip
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ijson

from simulator.errors import Problem, ScenarioError

MAX_TRACE_BYTES = 4 * 10**9  # of one file, after decompression
_MAX_EVENT_BYTES = 2**26  # the parser holds one event, or one value of the header, whole
_PIECE_BYTES = 2**20
_GZIP = b"\x1f\x8b"
_EXPORT = "export it again with torch.profiler's export_chrome_trace"


def refusal(path: Path | str, cause: str, fix: str = _EXPORT) -> ScenarioError:
    """The error for a file that is not a usable trace."""
    return ScenarioError(Problem("", cause, fix, str(path)))


def read_events(
    path: Path, take: Callable[[Any], None], progress: Callable[[float], None]
) -> dict[str, Any]:
    """Pass each event to `take`, and return the header's `distributedInfo`.

    Nothing else of the header is kept: it may hold the user's environment.
    """
    events, found = ijson.sendable_list(), ijson.sendable_list()
    parser = ijson.items_coro(events, "traceEvents.item", use_float=True)
    header = ijson.items_coro(found, "distributedInfo", use_float=True)
    read_bytes = last_event_bytes = 0
    try:
        for piece in _pieces(path, progress):
            read_bytes += len(piece)
            if read_bytes > MAX_TRACE_BYTES:
                cause = f"is over the limit of {MAX_TRACE_BYTES / 1e9:g} GB of JSON"
                raise refusal(path, cause, "profile fewer steps, or turn off with_stack")
            if read_bytes - last_event_bytes > _MAX_EVENT_BYTES:
                raise refusal(path, f"has {_MAX_EVENT_BYTES >> 20} MiB without a trace event")
            parser.send(piece)
            if not found:
                header.send(piece)
            last_event_bytes = read_bytes if events else last_event_bytes
            for event in events:
                take(event)
            events.clear()
        parser.close()
    except (ijson.JSONError, UnicodeError) as error:
        # The parser's message quotes the file, so only its kind is passed on.
        if not read_bytes:
            raise refusal(path, "is empty") from None
        if "premature EOF" in str(error) or "Incomplete" in str(error):
            raise _cut_short(path) from None
        raise refusal(path, "is not valid JSON, so it is not a profiler trace") from None
    finally:
        for each in (parser, header):
            _close(each)
    return found[0] if found and isinstance(found[0], dict) else {}


def _close(parser: Any) -> None:
    try:
        parser.close()
    except ijson.JSONError:
        return  # it was not given the whole file


def _pieces(path: Path, progress: Callable[[float], None]) -> Iterator[bytes]:
    try:
        with path.open("rb") as raw:
            size_bytes = max(path.stat().st_size, 1)
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP) else raw
            piece = file.read(_PIECE_BYTES).removeprefix(codecs.BOM_UTF8)
            while piece:
                yield piece
                progress(min(raw.tell() / size_bytes, 1) if raw.seekable() else 0)
                piece = file.read(_PIECE_BYTES)
    except EOFError:
        raise _cut_short(path) from None
    except (gzip.BadGzipFile, zlib.error):
        raise refusal(path, "is a damaged gzip file", "copy it again") from None
    except OSError as error:
        cause = f"cannot be read ({(error.strerror or str(error)).lower()})"
        raise refusal(path, cause, "check the path") from None


def _cut_short(path: Path) -> ScenarioError:
    return refusal(path, "is cut short", "copy it again, or let the profiler finish writing it")
