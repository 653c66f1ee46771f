"""Where `--out` writes. It replaces or removes only what clustersim wrote and nobody has changed.

A command calls `claim` before its work, and `write` after it. Each folder has a ledger with the
checksum of every file written there. A line is added before its file appears and is never removed,
so a kill, or a second command at the same time, leaves no file of ours unlisted.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from hashlib import file_digest
from pathlib import Path

from simulator.cli.common import note
from simulator.cli.unlisted import is_recognised
from simulator.errors import Problem, ScenarioError, escaped, refuse_file
from simulator.scenario.read.files import as_unicode, prepare_folder, unwritable, written_whole

LEDGER = ".clustersim-written"
REPORT = ("summary.json", "timeline.png", "report.html")
# Beside a new report, any of these from an earlier run would pass for a part of it.
BESIDE_A_REPORT = (
    *("timeline-detail.png", "utilization.png", "memory.png", "links.png"),
    *("trace.json", "traces/simulated-rank-*.json.gz"),
    *("progress.png", "interval.png", "size.png"),
)

Contents = str | bytes | Callable[[Path], object]  # a function writes to the path that it is given


@dataclass(frozen=True)
class Destination:
    """A folder that a command has claimed."""

    folder: Path
    patterns: Sequence[str]  # what this command replaces or removes
    inputs: Sequence[Path]
    force: bool

    def write(self, files: Mapping[str, Contents]) -> list[str]:
        """Write files by name, and remove the earlier outputs that they supersede.

        The folder does not change until all of them are whole.
        """
        paths = {self.folder / name: contents for name, contents in files.items()}
        ledger = self._ledger()
        others = [path for path in self._matches(self.patterns) if path not in paths]
        stale = [path for path in others if not self._objection(path, ledger)]
        with ExitStack() as staged:
            lines = []
            for path, contents in paths.items():
                prepare_folder(path.parent)
                partial = staged.enter_context(written_whole(path))
                if isinstance(contents, str):
                    contents = as_unicode(contents).encode()
                partial.write_bytes(contents) if isinstance(contents, bytes) else contents(partial)
                lines.append((self._name(path), _checksum(partial)))
            self._check(paths)  # the user may have saved a file while we worked
            self._record([line for line in lines if line not in ledger])
        for path in stale:
            with suppress(OSError):
                path.unlink()
                if path.parent != self.folder:
                    path.parent.rmdir()  # if that emptied it
        if kept := [self._name(path) for path in others if os.path.lexists(path)]:
            note(f"Left in {self.folder}, but not written by this run: {', '.join(kept)}")
        return list(files)

    def _check(self, paths: Iterable[Path]) -> None:
        ledger = self._ledger()
        problems: list[Problem] = []
        for path in filter(os.path.lexists, paths):
            if not (os.path.isfile(path) or os.path.islink(path)) or path.name == LEDGER:
                cause = "cannot be written (it is not a plain file)"
                raise refuse_file(path, cause, "choose another --out")
            if not self.force and (objection := self._objection(path, ledger)):
                fix = "move it, choose another --out, or add --force to replace it"
                problems += refuse_file(path, objection, fix).problems
        if problems:
            raise ScenarioError(*problems)

    def _objection(self, path: Path, ledger: set[tuple[str, str]]) -> str | None:
        """Say why a file is not ours to replace, if it is not."""
        name, listed = self._name(path), {name for name, _ in ledger}
        try:
            if path.is_symlink() or not path.is_file():
                return "is a link, which clustersim did not make"
            if any(each.exists() and path.samefile(each) for each in self.inputs):
                return "is one of the files to read"
            if not path.stat().st_size or (name, _checksum(path)) in ledger:
                return None
            if name in listed:
                return "has been changed since clustersim wrote it"
            if is_recognised(path, lambda other: self._name(other) not in listed):
                return None
        except OSError:
            return "exists, and cannot be read"
        return "exists, and clustersim has no record of writing it"

    def _matches(self, patterns: Iterable[str]) -> list[Path]:
        found = (
            self.folder.glob(each) if "*" in each else [self.folder / each] for each in patterns
        )
        return sorted({path for paths in found for path in paths if os.path.lexists(path)})

    def _name(self, path: Path) -> str:
        return escaped(as_unicode(path.relative_to(self.folder).as_posix()))

    def _ledger(self) -> set[tuple[str, str]]:
        path = self.folder / LEDGER
        if not os.path.lexists(path):
            return set()
        try:
            if path.is_symlink() or not path.is_file():
                raise OSError("it is not a plain file")
            with path.open("r+", encoding="utf-8", errors="replace") as file:
                lines = [line.rstrip("\n").partition("  ") for line in file]
        except OSError as error:
            raise unwritable(path, error) from None
        return {(name, checksum) for checksum, _, name in lines}

    def _record(self, lines: Iterable[tuple[str, str]]) -> None:
        # Each line ends the one before it, which a full disk may have cut short.
        with (self.folder / LEDGER).open("a", encoding="utf-8") as file:
            file.write("".join(f"\n{checksum}  {name}" for name, checksum in lines))


def claim(
    folder: Path,
    names: Sequence[str],
    inputs: Iterable[Path | str],
    force: bool,
    supersedes: Sequence[str] = (),
) -> Destination:
    """Make a folder ready, or refuse if a file that the command may write is the user's.

    `names` are all that it may write, and can hold a `*`. Earlier outputs of those names, or of
    the names that it `supersedes`, are removed if they are not written again.
    """
    prepare_folder(folder)
    found = Destination(folder, [*names, *supersedes], list(map(Path, inputs)), force)
    found._check(found._matches(names))
    return found


def claim_file(
    path: Path, inputs: Iterable[Path | str], force: bool
) -> Callable[[Contents], object]:
    """Claim a single file, and return the function that writes it."""
    prepare_folder(path.parent)
    found = Destination(path.parent, [], list(map(Path, inputs)), force)
    found._check([path])
    return lambda contents: found.write({path.name: contents})


def scenario_files(scenarios: Iterable[str], overrides: Mapping[str, object]) -> list[Path]:
    """List the scenarios' own files, and those that they name."""
    from simulator.scenario.read.source import load
    from simulator.studies.variants import named_files

    found = []
    for scenario in scenarios:
        found.append(Path(scenario))
        with suppress(ScenarioError):  # the command will say so; a pipe can be read only once
            source = load(scenario if os.path.isfile(scenario) else {}, dict(overrides))
            found += named_files(source).values()
    return found


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()
