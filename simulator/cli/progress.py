"""A progress bar on a terminal's standard error, for work that turns out to be long."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread
from time import monotonic

QUIET_S = 2.0
_REDRAW_S = 0.1


@contextmanager
def shown_progress(quiet_s: float = QUIET_S) -> Iterator[Callable[[str, float | None], None]]:
    """Yield a `Progress` callback whose reports are shown once `quiet_s` has passed.

    A thread shows them, because some phases report only once. A pipe or a file gets none.
    """
    began_s, ended = monotonic(), Event()
    latest: tuple[str, float | None] = ("starting", None)

    def report(doing: str, done: float | None) -> None:
        nonlocal latest
        latest = doing, done

    def show() -> None:
        if ended.wait(quiet_s) or not (sys.stderr and sys.stderr.isatty()):
            return
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

        console = Console(stderr=True)
        with suppress(OSError):  # progress that nobody reads is no reason to stop
            words = TextColumn("{task.description}", markup=False)
            columns = words, BarColumn(20), TaskProgressColumn(), "{task.fields[elapsed]}"
            # Standard output may be a pipe, so rich must not take it over.
            with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
                task = bar.add_task("", total=None, elapsed="")
                while not ended.wait(_REDRAW_S):
                    (doing, done), elapsed = latest, f"{monotonic() - began_s:.0f} s"
                    bar.tasks[0].total = None if done is None else 1
                    bar.update(task, description=doing, completed=done or 0, elapsed=elapsed)

    thread = Thread(target=show, daemon=True)
    thread.start()
    try:
        yield report
    finally:
        ended.set()
        thread.join()
