"""What the commands share: printing, writing, and the way they end."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from math import isfinite
from typing import TYPE_CHECKING, Any

from simulator.cli.streams import print_lookalikes
from simulator.errors import Problem, ScenarioError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from rich.console import RenderableType


BAD_INPUT, CLOSED_PIPE, INTERRUPTED = 2, 1, 130


def json_text(document: Any) -> str:
    """Write a document as strict JSON, in which NaN and infinity become null."""
    return json.dumps(_finite(document), indent=2, allow_nan=False) + "\n"


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not isfinite(value) else value


def print_json(document: Any) -> None:
    """Print a document to standard output as strict JSON."""
    sys.stdout.write(json_text(document))


def print_file(text: str) -> None:
    """Print text that is usually redirected to a file, and so is UTF-8 whatever the locale is."""
    from simulator.scenario.read.files import as_unicode

    sys.stdout.buffer.write(as_unicode(text).encode("utf-8"))


def print_view(view: RenderableType) -> None:
    """Print a rich renderable to standard output, without trailing spaces."""
    from rich.console import Console

    console = Console(markup=False, emoji=False, highlight=False)
    with console.capture() as page:
        console.print(view)
    print("\n".join(line.rstrip() for line in page.get().splitlines()))


def note(text: str) -> None:
    """Print a remark or a warning to standard error."""
    sys.stdout.flush()  # so that it follows the answer when both go to one file
    print(text, file=sys.stderr, flush=True)


def warn(problems: Iterable[Problem]) -> None:
    """Print each problem to standard error, as a warning."""
    for problem in problems:
        note(f"warning: {problem}")


def picture(ax: Axes) -> bytes:
    """Return a plot as a PNG."""
    from simulator.views.plots.pictures import png

    return png(ax)


@contextmanager
def exiting_cleanly() -> Iterator[None]:
    """Turn bad input, Ctrl-C and a closed pipe into exit statuses, without a traceback."""
    print_lookalikes()
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except ScenarioError as error:
        note(str(error))
        sys.exit(BAD_INPUT)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        sys.exit(CLOSED_PIPE)
