"""Which replay runs, and what happens without numba or without a cache."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from helpers import ideal, profiled

import simulator
from simulator.engine import choice
from simulator.engine.compiled import loading, run
from simulator.scenario.resolve.setup import prepare
from simulator.simulation import size
from simulator.simulation.jobs import simulate

JITTER = {"faults": [{"kind": "jitter", "sigma": "2%"}]}
LARGE = ideal(profiled(4, parameters="20M"), 256, 64, pp=2) | JITTER
needs_numba = pytest.mark.skipif(not loading.is_installed(), reason="needs the fast extra")


@pytest.fixture
def no_numba(monkeypatch):
    monkeypatch.setattr(loading, "is_installed", lambda: False)
    monkeypatch.setattr(loading, "load", lambda: pytest.fail("loaded numba"))


@pytest.fixture
def own_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    loading._cache_folder.cache_clear()
    yield tmp_path / "cache"
    loading._cache_folder.cache_clear()


@needs_numba
def test_a_small_run_never_imports_numba():
    loading.load()  # so that the cache is no reason
    code = "import simulator, sys; simulator.run('gpt3-175b'); sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@needs_numba
@pytest.mark.parametrize(("engine", "compiled"), [("auto", True), ("simpy", False)])
def test_a_large_run_is_compiled_unless_told_otherwise(engine, compiled, monkeypatch):
    loading.load()
    monkeypatch.setattr(run, "replay", replay := Mock(wraps=run.replay))
    simulator.run(LARGE, {"batch.global": 128 * 8}, engine=engine)
    assert replay.called == compiled


def test_without_numba_a_slow_run_says_what_to_install(no_numba, monkeypatch):
    monkeypatch.setattr(choice, "_SLOW_S", 1e-3)
    with pytest.warns(RuntimeWarning, match=r"256 ranks .* pip install 'clustersim\[fast\]'"):
        assert simulator.run(LARGE, {"batch.global": 128}).summary()["status"] == "ok"


def test_without_numba_a_run_that_needs_it_says_so(no_numba, monkeypatch, cli):
    ended = cli("run", "classroom-ddp", "--engine", "compiled")
    assert ended.status == 2 and "clustersim[fast]" in ended.err
    monkeypatch.setattr(size, "MAX_SIMPY_OPS", 100)
    with pytest.raises(simulator.ScenarioError, match=r"clustersim\[fast\]"):
        simulator.run(LARGE)


def test_an_unknown_engine_is_refused(cli):
    ended = cli("run", "classroom-ddp", "--engine", "numba")
    assert ended.status == 2 and "auto, simpy, compiled" in ended.err


@needs_numba
def test_the_compiled_replay_pauses_for_progress_and_ctrl_c(monkeypatch):
    whole_s = simulate(prepare(LARGE), engine="compiled").step_time_s
    monkeypatch.setattr(run, "_EVENTS_AT_ONCE", 1000)
    monkeypatch.setattr(run, "_INTERVALS_AT_ONCE", 10)
    assert simulate(prepare(LARGE), engine="compiled").step_time_s == whole_s

    def interrupt(doing, done):
        if doing.startswith("replaying") and 0.3 < done < 0.7:
            signal.raise_signal(signal.SIGINT)

    # A shell's background job starts with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            simulate(prepare(LARGE), progress=interrupt, engine="compiled")
    finally:
        signal.signal(signal.SIGINT, before)


@needs_numba
@pytest.mark.skipif(os.name != "posix", reason="there is no lock")
def test_workers_that_start_at_once_compile_once(own_cache, monkeypatch):
    compiling = Mock(side_effect=lambda command, **_: (folder / "ready").touch())
    monkeypatch.setattr(loading.subprocess, "run", compiling)
    folder = loading._cache_folder()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(loading._compile_apart, [folder] * 4))
    assert compiling.call_count == 1 and own_cache in folder.parents


@needs_numba
def test_a_cache_that_cannot_be_written_moves_to_the_temporary_folder(own_cache, monkeypatch):
    own_cache.touch()  # a file where the folder should be
    monkeypatch.setattr(loading.tempfile, "tempdir", str(own_cache.parent))
    assert loading._cache_folder().parents[1] == own_cache.parent
