"""Makes TERM and HUP end a command as Ctrl-C does, so that it keeps what it has found."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from simulator.cli.common import INTERRUPTED
from simulator.cli.streams import point_at_null

_KILLED = 128  # a shell adds the signal's number to this


@contextmanager
def stopping_as_on_ctrl_c() -> Iterator[None]:
    """Raise KeyboardInterrupt at the first TERM or HUP, and exit with that signal's status."""
    received: list[int] = []

    def stop(number: int, _: object) -> None:
        if number != signal.SIGTERM:  # the terminal has gone, and printing to it would fail
            for descriptor in terminals:
                point_at_null(descriptor, os.O_WRONLY)
        received.append(number)
        if len(received) == 1:  # shells and `timeout` send a second, which must not stop the saving
            raise KeyboardInterrupt

    terminals = [stream.fileno() for stream in (sys.stdout, sys.stderr) if stream.isatty()]
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) == signal.SIG_DFL:  # nohup's choice stands
            signal.signal(number, stop)
    try:
        yield
    except SystemExit as ended:
        if received and ended.code == INTERRUPTED:
            sys.exit(_KILLED + received[0])
        raise
