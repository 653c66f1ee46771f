"""Makes the standard streams safe to use when they are closed, full or cannot encode the text."""

import codecs
import io
import os
import sys
from typing import Any, TextIO

from simulator.errors import Problem, ScenarioError

_LOOKALIKES = {"×": "x", "·": "|", "µ": "u", "−": "-", "→": ">", "…": "~"}
_STDIN, _STDOUT, _STDERR = range(3)


class _GuardedOutput(io.FileIO):
    """Standard output or error, which discards everything after its first failed write.

    A failure on standard output ends the command. One on standard error does not, because the
    answer can still be given.
    """

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            # Python flushes once more as it exits, and that must not fail again.
            point_at_null(self.fileno(), os.O_WRONLY)
            if self.fileno() == _STDERR:
                return len(data)
            if isinstance(error, BrokenPipeError):
                raise
            cause = f"cannot be written ({(error.strerror or str(error)).lower()})"
            problem = Problem("", cause, "redirect it to another file", "standard output")
            raise ScenarioError(problem) from None


def guard_standard_streams() -> None:
    """Replace this process's standard streams with ones whose failures give no traceback."""
    # A closed stream's descriptor would go to the next file that is opened. Hold each one with
    # the null device, opened the wrong way round so that using it still fails.
    if sys.stdin is None:
        point_at_null(_STDIN, os.O_WRONLY)
        sys.stdin = io.TextIOWrapper(io.BufferedReader(io.FileIO(_STDIN, closefd=False)))
    sys.stdout = _guarded(sys.stdout, _STDOUT)
    sys.stderr = _guarded(sys.stderr, _STDERR)


def print_lookalikes() -> None:
    """Have standard output print an ASCII lookalike for a character that its encoding lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        codecs.register_error("lookalikes", _lookalikes)
        sys.stdout.reconfigure(errors="lookalikes")


def _guarded(stream: TextIO | None, descriptor: int) -> TextIO:
    if stream is None:
        point_at_null(descriptor, os.O_RDONLY)
    elif stream.isatty() or stream not in (sys.__stdout__, sys.__stderr__):
        return stream  # a terminal never fills up, and a caller's own stream is left alone
    return io.TextIOWrapper(
        io.BufferedWriter(_GuardedOutput(descriptor, "w", closefd=False)),
        stream.encoding if stream else "utf-8",
        errors="backslashreplace",
        line_buffering=descriptor == _STDERR,
    )


def point_at_null(descriptor: int, mode: int) -> None:
    """Make a file descriptor lead to the null device."""
    null = os.open(os.devnull, mode)
    if null != descriptor:
        os.dup2(null, descriptor)
        os.close(null)
    os.set_inheritable(descriptor, True)


def _lookalikes(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    letters = error.object[error.start : error.end]
    return "".join(_LOOKALIKES.get(letter, "?") for letter in letters), error.end
