"""Streams the lines of a log, which may be large and may hold colours or stray bytes."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from simulator.scenario.read.files import unreadable

MAX_LINE = 2**16  # a longer one comes in pieces
NUMBER = r"\d{1,15}(?:\.\d{1,20})?(?:[eE][-+]?\d{1,2})?"  # a pattern, for finite numbers only
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def lines_of(path: Path) -> Iterator[str]:
    """Yield each line without its colours. Each redrawing of a progress bar is a line."""
    try:
        with path.open("rb") as file:
            # `read_text` would hold the whole log. Three bytes show any byte-order mark.
            encoding = json.detect_encoding(file.peek(3)[:3])
            with io.TextIOWrapper(file, encoding, "replace") as text:
                while line := text.readline(MAX_LINE):
                    yield _COLOUR.sub("", line).replace("\xa0", " ")
    except OSError as error:
        raise unreadable(path, error) from None
