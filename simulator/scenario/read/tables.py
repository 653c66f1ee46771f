"""Reads the rows of a table, as spreadsheets and scripts save it."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path

from simulator.errors import refuse_file

SEPARATORS = ",;\t|"


def separator_of(header: str) -> str:
    """Return the separator that a header uses most."""
    return max(SEPARATORS, key=header.count)


def rows_from(lines: Sequence[str], start: int, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of the header, `lines[start]`, and of each row below it.

    Blank rows, `#` comments and repeats of the header are left out.
    """
    text = (line + "\n" for line in lines[start:])
    reader = csv.reader(text, delimiter=separator_of(lines[start]), skipinitialspace=True)
    header = None
    try:
        for row in reader:
            cells = list(map(str.strip, row))
            names = "\0".join(cells).lower()
            if header is None or (any(cells) and cells[0][:1] != "#" and names != header):
                yield start + reader.line_num, cells
            header = header or names
    except csv.Error as error:
        where, fix = f"{path}:{start + reader.line_num}", "check its quotes, or drop long text"
        raise refuse_file(where, f"is not valid CSV: {error}", fix) from None
