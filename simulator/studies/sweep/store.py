"""A sweep's CSV: a row is added as each point finishes, and the same sweep can resume from it."""

import csv
import io
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO
from zlib import crc32

from simulator.errors import Problem, ScenarioError, printable, refuse_file
from simulator.scenario.read.files import prepare_folder, unwritable, written_whole
from simulator.scenario.read.source import Overrides
from simulator.studies.variants import FIGURES, Row
from simulator.version import VERSION
from simulator.views.words import value_words

FORMAT_VERSION = 1
STORED: Mapping[str, type] = {**FIGURES, "release": str}  # of clustersim, that simulated the row
_STAMPS = ("point", "format_version", "fingerprint", "checksum")
_LINE_END = re.compile(rb',"?c[0-9a-f]{8}"?\r?$')
_MOST_HEADER_BYTES = 2**16
_FORMULA_STARTS = ("=", "+", "-", "@", "'")  # and the apostrophe that disarms them


@dataclass(frozen=True)
class Store:
    """An open CSV file that holds the finished points of one sweep."""

    path: Path
    file: BinaryIO
    points: Sequence[Overrides]
    fingerprint: str

    def set_aside_other_release(self) -> Path | None:
        """If another release swept these keys, move its table whole to a new file, and name it."""
        header = _cells(first := self._first_line())
        ours = list(map(_cell, self._columns))
        start, stamps = len(self.points[0]) + 1, len(_STAMPS)
        if header[:start] != ours[:start] or header[-stamps:] != ours[-stamps:]:
            return None
        rest = self.file.read()
        rows = (row for row in map(_cells, rest.splitlines()) if len(row) == len(header))
        if header == ours and all(row[header.index("release")] in (VERSION, "") for row in rows):
            return None
        names = (f"{self.path.stem}.old{n if n > 1 else ''}{self.path.suffix}" for n in count(1))
        kept = next(path for path in map(self.path.with_name, names) if not os.path.lexists(path))
        with written_whole(kept) as partial:
            partial.write_bytes(first + rest)
        self.file.truncate(0)
        return kept

    def saved(self, force: bool = False) -> dict[int, Row]:
        """The figures of the points that are done. Only `force` empties a file that is not ours."""
        try:
            return self._saved()
        except ScenarioError:
            if not force:
                raise
        self.file.truncate(0)
        return self._saved()

    def _saved(self) -> dict[int, Row]:
        header = _csv_line(self._columns)
        first = self._first_line()
        if header.startswith(first) and first != header:  # empty, or cut short by a full disk
            self._append(header[len(first) :])
            return {}
        self._check_header(first)
        whole, newline, last = self.file.read().rpartition(b"\n")
        # A kill may have cut the last line short.
        is_torn = bool(last) and not _LINE_END.search(last)
        kept = whole + newline + (b"" if is_torn else last)
        rows: dict[int, Row] = {}
        for number, line in enumerate(kept.splitlines(), 2):
            if line.strip(b", "):
                point, rows[point] = self._parse(line, number)
        if is_torn:
            self.file.truncate(len(first) + len(kept))
        if not (first + kept).endswith(b"\n"):
            self._append(b"\n")
        # A worker's death may have been the machine's fault, so that point gets another try.
        return {point: row for point, row in rows.items() if row["status"] != "failed"}

    def add(self, point: int, figures: Row) -> None:
        self._append(self._line(point, figures))

    def finish(self, rows: Mapping[int, Row]) -> None:
        """Write these points' rows in the grid's order."""
        with written_whole(self.path) as partial:
            lines = (self._line(point, rows[point]) for point in sorted(rows))
            partial.write_bytes(_csv_line(self._columns) + b"".join(lines))
            self.file.close()  # Windows cannot replace an open file

    def _first_line(self) -> bytes:
        self.file.seek(0)
        return self.file.readline(_MOST_HEADER_BYTES)

    @property
    def _columns(self) -> list[str]:
        return [*self.points[0], *STORED, *_STAMPS]

    def _check_header(self, line: bytes) -> None:
        if _cells(line) == list(map(_cell, self._columns)):
            return
        if _cells(line)[-len(_STAMPS) :] == list(_STAMPS):
            raise self._refusal("holds a sweep with other columns")
        raise self._refusal("exists, and is not a table as a sweep writes it")

    def _line(self, point: int, figures: Row) -> bytes:
        figures = {name: figures[name] for name in STORED}
        stamps = point, FORMAT_VERSION, self.fingerprint, _checksum(point, figures)
        return _csv_line([*self.points[point].values(), *figures.values(), *stamps])

    def _parse(self, line: bytes, number: int) -> tuple[int, Row]:
        edited = self._refusal("has been changed since the sweep wrote it", number)
        if len(cells := _cells(line)) != len(self._columns):
            raise edited
        *texts, point, version, fingerprint, checksum = cells[len(self.points[0]) :]
        if version.isdecimal() and version != str(FORMAT_VERSION):
            raise self._refusal(f"is in format version {version}, not {FORMAT_VERSION}")
        if fingerprint != self.fingerprint:
            raise self._refusal("holds a sweep of a different scenario or grid")
        try:
            figures = {name: _value(STORED[name], x) for name, x in zip(STORED, texts)}
            if checksum == _checksum(int(point), figures):
                return int(point), figures
        except (ValueError, KeyError, TypeError):
            pass
        raise edited

    def _append(self, line: bytes) -> None:
        try:
            self.file.write(line)
            self.file.flush()
        except OSError as error:
            raise unwritable(self.path, error) from None

    def _refusal(self, cause: str, line: int = 0) -> ScenarioError:
        where = f"{self.path}:{line}" if line else str(self.path)
        return refuse_file(where, cause, "choose another --out, or delete it, or add --force")


@contextmanager
def opened(path: Path, points: Sequence[Overrides], fingerprint: str) -> Iterator[Store]:
    """Open a sweep's CSV file, and lock it against other sweeps."""
    prepare_folder(path.parent)
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise OSError("it is not a plain file")
        file = path.open("a+b")
    except OSError as error:
        raise unwritable(path, error) from None
    try:
        _lock(file, path)
        yield Store(path.resolve() if path.is_symlink() else path, file, points, fingerprint)
    finally:
        # Every row is flushed as it is added. Closing could only repeat a failure that was raised.
        with suppress(OSError):
            file.close()


def _lock(file: BinaryIO, path: Path) -> None:
    if sys.platform == "win32":
        return
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        problem = Problem("", "another sweep is writing to it", "let that one end", str(path))
        raise ScenarioError(problem) from None
    except OSError:
        pass  # some cluster file systems have no locks


def _checksum(point: int, figures: Row) -> str:
    """Tells if a spreadsheet has rounded a figure. With a letter in front, it stays text."""
    return f"c{crc32(_csv_line([point, *figures.values()])):08x}"


def _cells(line: bytes) -> list[str]:
    try:
        return next(csv.reader([line.decode("utf-8-sig")]), [])
    except (UnicodeDecodeError, csv.Error):
        return []


def _csv_line(values: Iterable[Any]) -> bytes:
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(map(_cell, values))
    return line.getvalue().encode()


def _cell(value: Any) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    if value is None or isinstance(value, int | float):
        return "" if value is None else str(value)
    text = printable(value_words(value))
    return "'" + text if text.lstrip().startswith(_FORMULA_STARTS) else text


def _value(kind: type, text: str) -> Any:
    if not text:
        return None
    if kind is tuple:
        return tuple(map(float, json.loads(text)))
    if kind is bool:
        return {"true": True, "false": False}[text.lower()]
    return printable(text.removeprefix("'")) if kind is str else kind(text)
