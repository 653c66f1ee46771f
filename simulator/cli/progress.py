"""Progress on standard error, for work that turns out to be long."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from threading import Event, Thread
from time import monotonic

QUIET_S = 2.0
_REDRAW_S = 0.1  # on a terminal
_LINE_EVERY_S = 5.0  # in a log
_BAR_CELLS = 20


@contextmanager
def shown_progress(quiet_s: float = QUIET_S) -> Iterator[Callable[[str, float | None], None]]:
    """Yield a `Progress` callback whose reports are shown once `quiet_s` has passed.

    A thread draws them, because some phases report only once.
    """
    began_s, ended = monotonic(), Event()
    latest: tuple[str, float | None] = ("starting", None)
    live = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"

    def report(doing: str, done: float | None) -> None:
        nonlocal latest
        latest = doing, done

    def draw() -> None:
        if ended.wait(quiet_s):
            return
        with suppress(OSError):  # progress that nobody reads is no reason to stop
            for frame in count():
                elapsed_s = monotonic() - began_s
                _write(_frame(*latest, elapsed_s, frame) if live else _line(*latest, elapsed_s))
                if ended.wait(_REDRAW_S if live else _LINE_EVERY_S):
                    break
            if live:
                _write("\r\x1b[K")

    thread = Thread(target=draw, daemon=True)
    thread.start()
    try:
        yield report
    finally:
        ended.set()
        thread.join()


def _line(doing: str, done: float | None, elapsed_s: float) -> str:
    return f"[{elapsed_s:.0f} s] {doing}{'' if done is None else f': {done:.0%}'}\n"


def _frame(doing: str, done: float | None, elapsed_s: float, frame: int) -> str:
    spinner = "|/-\\"[frame % 4]
    bar = "" if done is None else f" [{'#' * round(done * _BAR_CELLS):{_BAR_CELLS}}] {done:.0%}"
    columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
    return "\r" + f"{spinner} {doing}{bar} {elapsed_s:.0f} s"[: columns - 1] + "\x1b[K"


def _write(text: str) -> None:
    sys.stderr.write(text)
    sys.stderr.flush()
