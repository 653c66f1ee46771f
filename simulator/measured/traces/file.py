"""The events of a trace file, parsed piece by piece so that the file is never held whole."""

import codecs
import gzip
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BufferedReader
from itertools import chain, tee
from pathlib import Path
from typing import Any, NamedTuple, cast

import ijson

from simulator.errors import ScenarioError, printable, refuse_file
from simulator.scenario.read.files import unreadable

MAX_TRACE_BYTES = 4 * 10**9  # of one file, after decompression
SUFFIXES, ARCHIVES = (".json", ".json.gz"), (".tar", ".tar.gz", ".tgz")
_PIECE_BYTES = 2**16
_GZIP = b"\x1f\x8b"
# The profiler leaves control characters in names as they are, which JSON forbids.
_NO_CONTROLS = bytes.maketrans(bytes(range(32)), b" " * 32)
_TOO_DEEP = "[" * 100  # ijson's memory grows with the square of the depth
_EXPORT = "export it again with torch.profiler's export_chrome_trace"


def refusal(path: Path | str, cause: str, fix: str = _EXPORT) -> ScenarioError:
    """The error for a file that is not a usable trace."""
    return refuse_file(path, cause, fix)


class TraceFile(NamedTuple):
    """A trace, as two readings of its JSON: one finds the header, and one the events."""

    path: Path
    header: list[Iterator[bytes]]  # taken out when read, or a pipe's `tee` would keep it all
    body: Iterator[bytes]


def is_trace_name(path: Path, suffixes: tuple[str, ...] = SUFFIXES) -> bool:
    """Tell whether a file in a folder or an archive is to be read."""
    return path.name.lower().endswith(suffixes) and not path.name.startswith(".")


def traces_in(path: Path, progress: Callable[[float], None]) -> Iterator[TraceFile]:
    """Yield a file's trace, or each trace of an archive. Nothing is extracted to disk."""
    with _refusing(path), path.open("rb") as raw:
        size_bytes = max(path.stat().st_size, 1)

        def report() -> None:
            progress(min(raw.tell() / size_bytes, 1) if raw.seekable() else 0)

        if not path.is_file():  # a pipe can be read only once
            readings: list[Iterator[bytes]] = list(tee(_pieces(path, raw, report)))
            yield TraceFile(path, readings, readings.pop())
            return
        with path.open("rb") as again:
            pairs = [(path, again, raw)]
            is_archive = path.name.lower().endswith(ARCHIVES)
            for name, first, second in _members(path, again, raw) if is_archive else pairs:
                yield TraceFile(name, [_pieces(name, first, report)], _pieces(name, second, report))


def _members(
    path: Path, *readers: BufferedReader
) -> Iterator[tuple[Path, BufferedReader, BufferedReader]]:
    """Stream an archive twice over, side by side, since going back in gzip starts it again."""
    with (
        tarfile.open(fileobj=readers[0], mode="r|*") as one,
        tarfile.open(fileobj=readers[1], mode="r|*") as other,
    ):
        count = 0
        for member, twin in zip(one, other):
            if member.isfile() and is_trace_name(Path(member.name)):
                count += 1
                files = cast(
                    list[BufferedReader], [one.extractfile(member), other.extractfile(twin)]
                )
                yield path / printable(member.name).lstrip("/"), files[0], files[1]
    if not count:
        raise refusal(path, "has no .json or .json.gz file", "archive the traces themselves")


def read_events(file: TraceFile, take: Callable[[Any], None]) -> dict[str, Any]:
    """Pass each event to `take`, and return the header's `distributedInfo`.

    Nothing else of the header is kept: it may hold the user's environment.
    """
    first = next(file.body)
    is_bare_array = first.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")
    header = file.header.pop()
    distributed = (
        None if is_bare_array else next(_items(file.path, header, "distributedInfo"), None)
    )
    del header
    place = "item" if is_bare_array else "traceEvents.item"
    for event in _items(file.path, chain([first], file.body), place):
        take(event)
    return distributed if isinstance(distributed, dict) else {}


def header_value(path: Path, key: str) -> Any:
    """The value of one top-level key of a trace, or None."""
    with _refusing(path), path.open("rb") as raw:
        return next(_items(path, _pieces(path, raw, lambda: None), key), None)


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


def _pieces(path: Path, raw: BufferedReader, report: Callable[[], None]) -> Iterator[bytes]:
    with _refusing(path):
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP) else raw
        read_bytes = 0
        while piece := file.read(_PIECE_BYTES):
            if (read_bytes := read_bytes + len(piece)) > MAX_TRACE_BYTES:
                cause = f"is over the limit of {MAX_TRACE_BYTES / 1e9:g} GB of JSON"
                raise refusal(path, cause, "profile fewer steps, or turn off with_stack")
            yield piece
            report()
    if not read_bytes:
        raise refusal(path, "is empty")


@contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except tarfile.TarError:
        raise refusal(path, "is cut short, or is not a tar archive", "copy it again") from None
    except EOFError:
        raise _cut_short(path) from None
    except (gzip.BadGzipFile, zlib.error):
        raise refusal(path, "is a damaged gzip file", "copy it again") from None
    except OSError as error:
        raise unreadable(path, error) from None


def _cut_short(path: Path) -> ScenarioError:
    return refusal(path, "is cut short", "copy it again, or let the profiler finish writing it")
