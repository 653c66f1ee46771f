"""The events of a trace file, parsed piece by piece so that the file is never held whole.

ijson would do this too, but takes four times as long.
"""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from simulator.errors import ScenarioError, refuse_file
from simulator.scenario.read.files import unreadable

MAX_TRACE_BYTES = 4 * 10**9  # of one file, after decompression
_MAX_VALUE_LETTERS = 2**24  # one event, or one value of the header, is held whole
_NEAR_END = 16  # an error this near the window's end may only be a value that goes on beyond it
_NEXT = re.compile(r"[^\s,]")
_PIECE_BYTES = 2**20
_GZIP = b"\x1f\x8b"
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
    text, distributed = _Text(path, _pieces(path, progress)), {}
    text.expect("{")
    while text.peek() != "}":
        key = text.value()
        text.expect(":")
        if key == "traceEvents":
            text.expect("[")
            while text.peek() != "]":
                take(text.value())
            text.expect("]")
        elif isinstance(value := text.value(), dict) and key == "distributedInfo":
            distributed = value
    return distributed


class _Text:
    """A window on a JSON file, from which the standard library parses one value at a time."""

    def __init__(self, path: Path, pieces: Iterator[bytes]) -> None:
        self._path, self._pieces = path, pieces
        self._decode = codecs.getincrementaldecoder("utf-8-sig")("replace").decode
        self._parse = json.JSONDecoder(strict=False).raw_decode
        self._text, self._at, self._read_bytes = "", 0, 0

    def peek(self) -> str:
        """The next character that is not a space or a comma."""
        while not (found := _NEXT.search(self._text, self._at)):
            self._at = len(self._text)
            self._read_on()
        self._at = found.start()
        return found[0]

    def expect(self, mark: str) -> None:
        if self.peek() != mark:
            raise self._invalid()
        self._at += 1

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._parse(self._text, self._at)
                # A number at the window's end may go on beyond it.
                if not isinstance(value, int | float) or self._text[end : end + 3].strip("eE+-."):
                    self._at = end
                    return value
            except json.JSONDecodeError as error:
                if len(self._text) - error.pos > _NEAR_END and "Unterminated" not in error.msg:
                    raise self._invalid() from None
            except (RecursionError, ValueError):
                raise self._invalid() from None
            self._read_on()

    def _read_on(self) -> None:
        """At least doubles what is left of the window, so that a long value is not tried often."""
        left = self._text[self._at :]
        if len(left) > _MAX_VALUE_LETTERS:
            raise refusal(self._path, f"has a value of over {_MAX_VALUE_LETTERS >> 20} MiB")
        more = b"".join(islice(self._pieces, 1 + len(left) // _PIECE_BYTES))
        if not more:
            raise _cut_short(self._path) if self._read_bytes else refusal(self._path, "is empty")
        self._read_bytes += len(more)
        if self._read_bytes > MAX_TRACE_BYTES:
            cause = f"is over the limit of {MAX_TRACE_BYTES / 1e9:g} GB of JSON"
            raise refusal(self._path, cause, "profile fewer steps, or turn off with_stack")
        self._text, self._at = left + self._decode(more), 0

    def _invalid(self) -> ScenarioError:
        fix = "give a file from torch.profiler; a training log goes to `clustersim diff`"
        return refusal(self._path, "is not valid JSON in the form of a profiler trace", fix)


def _pieces(path: Path, progress: Callable[[float], None]) -> Iterator[bytes]:
    try:
        with path.open("rb") as raw:
            size_bytes = max(path.stat().st_size, 1)
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP) else raw
            piece = file.read(_PIECE_BYTES)
            while piece:
                yield piece
                progress(min(raw.tell() / size_bytes, 1) if raw.seekable() else 0)
                piece = file.read(_PIECE_BYTES)
    except EOFError:
        raise _cut_short(path) from None
    except (gzip.BadGzipFile, zlib.error):
        raise refusal(path, "is a damaged gzip file", "copy it again") from None
    except OSError as error:
        raise unreadable(path, error) from None


def _cut_short(path: Path) -> ScenarioError:
    return refusal(path, "is cut short", "copy it again, or let the profiler finish writing it")
