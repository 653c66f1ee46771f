"""A sweep's CSV: a row is added as each point finishes, and the same sweep can resume from it."""

import csv
import io
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from simulator.errors import Problem, ScenarioError
from simulator.scenario.files import prepare_folder, written_whole
from simulator.studies.variants import FIGURES, Row
from simulator.views.words import printable, value_words

FORMAT_VERSION = 1
_STAMPS = ("point", "format_version", "fingerprint")
_FORMULA_STARTS = ("=", "+", "-", "@", "'")  # and the apostrophe that disarms them


@dataclass(frozen=True)
class Store:
    path: Path
    file: BinaryIO
    points: Sequence[Row]
    fingerprint: str

    def saved(self) -> dict[int, Row]:
        """The figures of the points that are done. Nothing is changed unless the file is ours."""
        header = self._header()
        self.file.seek(0)
        first = self.file.readline(len(header) + 2**16)
        if not first:
            self._append(header)
            return {}
        if first.rstrip() != header.rstrip():
            is_sweep = first.rstrip().endswith(",".join(_STAMPS).encode())
            cause = "holds a different sweep" if is_sweep else "exists, and is not a sweep's table"
            raise self._refusal(cause)
        # A kill may have cut the last line short.
        whole, newline, torn = self.file.read().rpartition(b"\n")
        try:
            lines = whole.decode().splitlines()
            rows = dict(self._parse(cells) for cells in csv.reader(lines) if cells)
        except ScenarioError:
            raise
        except (ValueError, KeyError, csv.Error):
            raise self._refusal("has rows that a sweep did not write") from None
        if torn:
            self.file.truncate(len(first) + len(whole) + len(newline))
        if not first.endswith(b"\n"):
            self._append(b"\n")
        # A worker's death may have been the machine's fault, so that point gets another try.
        return {point: row for point, row in rows.items() if row["status"] != "failed"}

    def add(self, point: int, figures: Row) -> None:
        self._append(self._line(point, figures))

    def finish(self, rows: Sequence[Row]) -> None:
        """Put the rows in the grid's order."""
        with written_whole(self.path) as partial:
            partial.write_bytes(self._header() + b"".join(map(self._line, range(len(rows)), rows)))
            self.file.close()  # Windows cannot replace an open file

    def _header(self) -> bytes:
        return _csv_line([*self.points[0], *FIGURES, *_STAMPS])

    def _line(self, point: int, figures: Row) -> bytes:
        stamps = point, FORMAT_VERSION, self.fingerprint
        return _csv_line([*self.points[point].values(), *figures.values(), *stamps])

    def _parse(self, cells: list[str]) -> tuple[int, Row]:
        *texts, point, version, fingerprint = cells[len(self.points[0]) :]
        if version != str(FORMAT_VERSION):
            raise self._refusal(f"is not in format version {FORMAT_VERSION}")
        if fingerprint != self.fingerprint:
            raise self._refusal("holds a sweep of a different scenario, grid or release")
        if int(point) not in range(len(self.points)):
            raise ValueError(point)
        named = zip(FIGURES.items(), texts, strict=True)
        return int(point), {name: _value(kind, text) for (name, kind), text in named}

    def _append(self, line: bytes) -> None:
        try:
            self.file.write(line)
            self.file.flush()
        except OSError as error:
            raise _unwritable(self.path, error) from None

    def _refusal(self, cause: str) -> ScenarioError:
        return ScenarioError(
            Problem("", cause, "choose another --out, or delete it", str(self.path))
        )


@contextmanager
def opened(path: Path, points: Sequence[Row], fingerprint: str) -> Iterator[Store]:
    prepare_folder(path.parent)
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise OSError("it is not a plain file")
        file = path.open("a+b")
    except OSError as error:
        raise _unwritable(path, error) from None
    with file:
        _lock(file, path)
        yield Store(path.resolve() if path.is_symlink() else path, file, points, fingerprint)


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


def _unwritable(path: Path, error: OSError) -> ScenarioError:
    cause = f"cannot be written ({(error.strerror or str(error)).lower()})"
    return ScenarioError(Problem("", cause, "choose another path", str(path)))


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
    if kind is bool:
        return {"true": True, "false": False}[text.lower()]
    return text.removeprefix("'") if kind is str else kind(text)
