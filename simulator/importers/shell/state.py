"""What reading a script has found so far, and how the paths through it part and meet."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

from simulator.importers.shell.scope import Scope, Variables, mentioned
from simulator.importers.shell.syntax import Block


class Call(NamedTuple):
    """A command that the script would run, with its words expanded."""

    words: list[str]
    line: int
    environment: dict[str, str]


@dataclass
class ShellState:
    """The variables, functions and commands that reading a script has found so far."""

    scope: Scope
    passes_exits: bool = False
    calls: list[Call] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)  # code that may hold settings
    functions: list[Block] = field(default_factory=list)
    line: int = 0
    level: int = 0  # of function calls
    loops: int = 0  # around this command, within its function
    is_certain: bool = True  # that the innermost branch is taken
    is_live: bool = True  # False after a jump, until the place where it lands
    jumps: list[tuple[str, Variables]] = field(default_factory=list)  # that have not landed yet

    def path(self) -> list[Variables]:
        """The variables here, or nothing if this place is not reached."""
        return [self.scope.snapshot()] if self.is_live else []

    def join(self, paths: list[Variables], why: str) -> None:
        """Go on from any of these paths."""
        self.is_live = bool(paths)
        if paths:
            self.scope.variables = dict(reduce(lambda a, b: self.scope.merge(a, b, why), paths))

    def jump(self, target: str) -> None:
        self.jumps += [(target, variables) for variables in self.path()]
        self.is_live = False

    def landed(self, target: str) -> list[Variables]:
        """Take the paths that jumped to this target."""
        self.scope.spend(len(self.jumps))
        paths = [variables for name, variables in self.jumps if name == target]
        self.jumps = [jump for jump in self.jumps if jump[0] != target]
        return paths

    @contextmanager
    def subshell(self) -> Iterator[None]:
        """Run commands whose assignments and jumps do not outlast them."""
        before, jumps, self.jumps = self.scope.snapshot(), self.jumps, []
        yield
        self.scope.variables, self.jumps, self.is_live = before, jumps, True

    def touched_by(self, code: str) -> list[str]:
        """The names that some code may assign, itself or through the script's functions."""
        names = mentioned(code)
        if any(function.head[0] in code for function in self.functions):
            names += [name for function in self.functions for name in mentioned(function.head[1])]
        self.scope.spend(len(code) + 10 * len(names))
        return list(dict.fromkeys(names))
