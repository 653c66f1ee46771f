"""Times whole processes, today's code and the release in turn, so that the machine's drift cancels.

`python benchmarks/bench.py [WORD...]` picks the cases whose names have all those words.
"""

import compileall
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from threading import Timer
from typing import NamedTuple

from speed_cases import GROWTHS, MOST_GROWTH, OTHERS, TARGETS, Case, Growth

COMMIT = "2c82345"
ROOT = Path(__file__).parents[1].absolute()
RELEASE = ROOT / ".venv" / f"release-{COMMIT}"
RELEASE_NEEDS = "anyascii"  # beyond today's libraries, which both sides share
PACKAGES = ("simulator", "schedules", "topologies", "scenarios")
LIMIT_S = {ROOT: 300, RELEASE: 30}
TRIES, RETRY_WITHIN_S = 7, 4


class Run(NamedTuple):
    time_s: float
    megabytes: float  # the peak of the largest process
    failure: str = ""
    printed: bytes = b""


def install_release() -> None:
    """Unpack the release from git's history, unless that has been done."""
    if RELEASE.exists():
        return
    with tempfile.TemporaryDirectory() as folder:
        archive, unpacked = Path(folder, "release.tar"), Path(folder, "release")
        export = ["git", "archive", "--output", str(archive), COMMIT, *PACKAGES]
        if not shutil.which("git") or subprocess.run(export, cwd=ROOT).returncode:
            sys.exit(
                f"The release, commit {COMMIT}, could not be read from git's history.\n"
                "  fix: work in a git clone; if it is shallow, run git fetch --unshallow"
            )
        shutil.unpack_archive(archive, unpacked)
        install = ["pip", "install", "--quiet", "--target", str(unpacked), RELEASE_NEEDS]
        if subprocess.run([sys.executable, "-m", *install]).returncode:
            sys.exit(f"The release needs {RELEASE_NEEDS}, which pip could not install.")
        RELEASE.parent.mkdir(exist_ok=True)
        shutil.move(unpacked, RELEASE)


def measure(code: Path, arguments: str, limit_s: float | None = None) -> Run:
    """Run a command once, on the code in that folder."""
    limit_s = limit_s or LIMIT_S[code]
    module = [] if arguments.startswith("-c ") else ["-m", "simulator"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (code, ROOT)))}
    if code == RELEASE:
        environment["NUMBA_CACHE_DIR"] = str(RELEASE / "cache")
    with tempfile.TemporaryFile() as printed:
        start_s = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *module, *shlex.split(arguments)],
            stdout=printed,
            stderr=subprocess.DEVNULL,
            cwd=code,
            env=environment,
            start_new_session=True,
        )

        def stop() -> None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its workers

        timer = Timer(limit_s, stop)
        timer.start()
        try:
            _, status, usage = os.wait4(process.pid, 0)
        except KeyboardInterrupt:
            stop()
            raise
        finally:
            timer.cancel()
        time_s = time.perf_counter() - start_s
        printed.seek(0)
        megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
        failure = f"over {limit_s} s" if time_s >= limit_s else "cannot run it"
        return Run(time_s, megabytes, failure if status else "", printed.read())


def in_turn(*commands: tuple[Path, str]) -> list[Run]:
    """Return each command's quickest try. One that fails is not tried again."""
    start_s = time.perf_counter()
    best = [measure(*command) for command in commands]
    for _ in range(TRIES - 1):
        if time.perf_counter() - start_s > RETRY_WITHIN_S:
            break
        for place, command in enumerate(commands):
            if not best[place].failure:
                again = measure(*command)
                best[place] = again if again.failure else min(best[place], again)
    return best


def write_recorded_scenario(folder: Path) -> str:
    """Write one rank's trace of Llama 70B under FSDP, and return a scenario that replays it."""
    job = (
        "{model: llama3.1-70b, cluster: {preset: dgx-h100, gpus: 64}, parallel: {zero: 3},"
        " batch: {global: 256, seq_len: 4096}, training: {framework: torchtitan, recompute: full}}"
    )
    described, recorded = folder / "described.yaml", folder / "recorded.yaml"
    described.write_text(job)
    measure(ROOT, shlex.join(["run", str(described), "--ranks", "0", "--out", str(folder / "out")]))
    recorded.write_text("{recording: out/traces/simulated-rank-0.json.gz, cluster: dgx-h100}")
    return shlex.quote(str(recorded))


def case_row(case: Case) -> list[str]:
    """Time a case, and judge it against its target."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = case.arguments
        if "{recorded}" in arguments:
            arguments = arguments.replace("{recorded}", write_recorded_scenario(Path(folder)))
        evenly = [(ROOT, case.even)] if case.even else []
        now, release, *even = in_turn((ROOT, arguments), (RELEASE, arguments), *evenly)
    baseline = even[0] if even else release
    faster = baseline.time_s / now.time_s
    ratio = "" if now.failure or baseline.failure else f"{faster:.2f}× as fast"
    if ratio and even:
        ratio = f"{1 / faster:.2f}× the even job"
    is_met = (
        not now.failure
        and (faster >= case.faster or (case.faster == 1 and bool(baseline.failure)))
        and (not case.memory or now.megabytes <= case.memory * baseline.megabytes)
        and (not case.most_mb or now.megabytes <= case.most_mb)
        and (not case.proven or json.loads(now.printed)[0]["proven"])
    )
    return [case.name, *_cells(release), *_cells(now), ratio, _target(case), _verdict(is_met)]


def growth_row(growth: Growth) -> list[str]:
    """Time a command at its size and at ten times that."""
    sizes = growth.size, 10 * growth.size
    small, large = in_turn(*((ROOT, growth.arguments.format(size)) for size in sizes))
    failure = small.failure or large.failure
    factors = large.time_s / small.time_s, large.megabytes / small.megabytes
    cells = [failure, ""] if failure else [f"{factor:.1f}×" for factor in factors]
    is_met = not failure and max(factors) <= MOST_GROWTH
    return [growth.name, f"{growth.size:,}", *cells, f"{MOST_GROWTH}×", _verdict(is_met)]


def _cells(run: Run) -> list[str]:
    return [run.failure, ""] if run.failure else [f"{run.time_s:.2f}", f"{run.megabytes:,.0f}"]


def _target(case: Case) -> str:
    speed = f"within {1 / case.faster:g}×" if case.even else f"{case.faster:g}×"
    speed = "no slower" if case.faster == 1 else speed
    memory = case.memory and f"{case.memory:.0%} of the memory"
    most = case.most_mb and f"{case.most_mb:,} MB"
    return ", ".join(filter(None, [speed, memory or "", most or "", "proven" * case.proven]))


def _verdict(is_met: bool) -> str:
    return "yes" if is_met else "**no**"


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print each row as soon as it is measured. A table with no rows is left out."""
    for number, row in enumerate(rows):
        if not number:
            print(f"\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
        print(f"| {' | '.join(row)} |", flush=True)


def main(words: list[str]) -> None:
    def is_picked(name: str) -> bool:
        return all(word in name for word in words)

    tables = [[case for case in cases if is_picked(case.name)] for cases in (TARGETS, OTHERS)]
    growths = [each for each in GROWTHS if is_picked(f"ten times the {each.name}")]
    if not (any(tables) or growths):
        sys.exit("No case's name has all those words: see benchmarks/speed_cases.py.")
    install_release()
    for code in (ROOT, RELEASE):
        for package in PACKAGES:
            compileall.compile_dir(code / package, quiet=1)
        measure(code, "run classroom-1f1b --engine compiled", LIMIT_S[ROOT])  # fills the cache
    header = ["case", f"{COMMIT}, s", "MB", "today, s", "MB", "ratio", "target", "met"]
    for cases in tables:
        print_table(header, map(case_row, cases))
    header = ["ten times the", "from", "time", "memory", "target", "met"]
    print_table(header, map(growth_row, growths))


if __name__ == "__main__":
    main(sys.argv[1:])
