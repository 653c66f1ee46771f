"""Chooses between the two replays, which give the same times, by the work that each would have."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from simulator.engine.compiled import loading
from simulator.engine.record import Record
from simulator.engine.replay import run as on_simpy
from simulator.engine.system import System
from simulator.engine.waits import deadlock_error
from simulator.errors import refuse

ENGINES = ("auto", "simpy", "compiled")
INSTALL_FAST = "pip install 'clustersim[fast]'"

Progress = Callable[[str, float | None], None]  # what is being done, and how far it has got

# Seconds, measured on the machine of docs/speed.md. Only their ratios matter.
_SIMPY_INSTRUCTION_S = 9e-6  # of a program: a transfer between stages, or a fused block
_SIMPY_OP_S = 8e-6  # of a block that is not fused
_SIMPY_RATE_S = 8e-6  # of one flow set, each time that its rivals change
_COMPILED_INSTRUCTION_S, _COMPILED_OP_S = 8e-7, 8e-8
_LEAST_SAVING_S = 0.02
_LOADING_S = 1.0  # with a margin, as a near tie should stay on SimPy
_WORTH_COMPILING_S = 5.0  # compiling takes longer than this, but is done once for all later runs
_TIME_TO_COMPILE_S = 100.0  # a smaller budget would lose too much of itself on a busy machine
_SLOW_S = 10.0
_SAMPLE_OPS = 5000  # SimPy's first ops outside fused blocks show how many there will be
_SAMPLE_SHARE = 0.1  # of the run, at the least, that they stand for: its start is not typical
_MANY_RUNS = 4  # more than one scenario takes, with its runs for comparison

_lost_s: list[float] = []  # what the compiled replay would have saved in this process's runs
_expected_runs = 1


class LongWait(str):
    """A report of progress that deserves a warning where no progress is shown."""

    def __radd__(self, opening: str) -> "LongWait":
        return LongWait(f"{opening}{self}")


def no_progress(doing: str, done: float | None) -> None:
    """The `Progress` that reports nothing."""


class _TooSlowError(Exception):
    """Ends a replay on SimPy that the compiled one would overtake."""


def check_engine(engine: str) -> None:
    """Refuses an engine that is unknown or not installed."""
    if engine not in ENGINES:
        raise refuse("engine", f"there is no engine {engine!r}", f"use {', '.join(ENGINES)}")
    if engine == "compiled" and not loading.is_installed():
        raise refuse("engine", "the compiled replay needs numba", INSTALL_FAST)


def may_compile(engine: str) -> bool:
    """Whether a large run would go to the compiled replay."""
    return engine != "simpy" and loading.is_installed()


def engine_within(budget_s: float) -> str:
    """The engine for work that must end in time. Compiling heeds no deadline."""
    is_ready = loading.is_installed() and loading.is_compiled()
    return "auto" if is_ready or budget_s > _TIME_TO_COMPILE_S else "simpy"


@contextmanager
def expecting_runs(count: int) -> Iterator[None]:
    """Expects so many runs, as `expect_runs` does, until the `with` block ends."""
    before = _expected_runs
    expect_runs(count)
    try:
        yield
    finally:
        expect_runs(before)


def expect_runs(count: int) -> None:
    """Says that this process will make so many like runs, which share the cost of loading numba."""
    global _expected_runs
    _expected_runs = count


def replay(system: System, engine: str, fuse: bool, progress: Progress) -> Record:
    """Runs a system to its end or abort. A deadlock raises an error that says who waits on whom."""
    doing, record = f"replaying {len(system.ranks):,} ranks", None
    if engine != "compiled":
        with suppress(_TooSlowError):
            record = _on_simpy(system, engine, fuse, doing, progress)
    if record is None:
        from simulator.engine.compiled import run as compiled

        if not loading.is_loaded() and not loading.is_compiled():
            note = "compiling the replay, once for all later runs; this will take a while"
            progress(LongWait(note), None)
        record = compiled.replay(system, loading.load(), lambda done: progress(doing, done))
    if not record.abort and not all(rank.finished for rank in record.ranks):
        raise deadlock_error(record)
    return record


def _on_simpy(system: System, engine: str, fuse: bool, doing: str, progress: Progress) -> Record:
    instructions = sum(len(rank.lowered) for rank in system.ranks)
    compiled_s = instructions * _COMPILED_INSTRUCTION_S + system.op_count * _COMPILED_OP_S
    saving_s = 0.0

    def watch(done: float, unfused_ops: int, rates: int) -> None:
        nonlocal saving_s
        if unfused_ops > _SAMPLE_OPS:
            unfused_ops = min(round(unfused_ops / max(done, _SAMPLE_SHARE)), system.op_count)
        simpy_s = instructions * _SIMPY_INSTRUCTION_S + unfused_ops * _SIMPY_OP_S
        simpy_s += rates * _SIMPY_RATE_S / max(done, _SAMPLE_SHARE)
        saving_s = simpy_s - compiled_s - _LEAST_SAVING_S
        if engine == "auto" and _is_worth_starting(saving_s - done * simpy_s):
            raise _TooSlowError
        note = doing
        if simpy_s > _SLOW_S:
            missing = "" if loading.is_installed() else f", and {INSTALL_FAST} would speed it up"
            note = LongWait(f"{doing} on SimPy; this will take a while{missing}")
        progress(note, done)

    watch(0.0, 0, 0)
    record = on_simpy.replay(system, fuse, watch)
    if saving_s > 0:
        _lost_s.append(saving_s)
    return record


def _is_worth_starting(saving_s: float) -> bool:
    """Many short runs, as in a plan, go to the compiled replay once they have lost its cost."""
    if saving_s <= 0 or loading.is_loaded():
        return saving_s > 0
    saving_s += sum(_lost_s) if len(_lost_s) >= _MANY_RUNS else 0
    if saving_s * _expected_runs < _LOADING_S or not loading.is_installed():
        return False
    return saving_s > _WORTH_COMPILING_S or loading.is_compiled()
