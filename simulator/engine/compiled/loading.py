"""Compiles the replay once, and loads it from the cache ever after.

The cache is in the user's cache folder, so the installation may be read-only. It is named by a hash
of the engine's sources, because numba itself notices a change to only one file. A process of its
own compiles, as LLVM does not hear Ctrl-C, and a lock makes any others wait for it.
"""

import getpass
import hashlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from shutil import rmtree

from simulator.engine.compiled.state import State, empty_state

RunEvents = Callable[[State, int], int]

_ENGINE = Path(__file__).parents[1]
# The files outside this folder whose functions or constants are compiled in.
_ALSO_COMPILED = "host.py", "inputs.py", "lower.py", "rates.py", "record.py", "system.py"
_READY = "ready"

_loaded: list[RunEvents] = []


@cache
def is_installed() -> bool:
    """Whether the `fast` extra is there. This imports none of it."""
    return find_spec("numba") is not None


def is_loaded() -> bool:
    """Whether this process has the compiled replay already."""
    return bool(_loaded)


def is_compiled() -> bool:
    """Whether the cache has the compiled replay."""
    folder = _cache_folder()
    return folder is not None and (folder / _READY).exists()


def load() -> RunEvents:
    """The compiled `run_events`. It is compiled first if the cache lacks it."""
    if not _loaded:
        folder = _cache_folder()
        if folder and not is_compiled():
            _compile_apart(folder)
        try:
            _loaded.append(_compiled(folder))
        except Exception:  # the cache is damaged or the disk is full; any other error comes again
            if folder:
                rmtree(folder, ignore_errors=True)
            _loaded.append(_compiled(None))
    return _loaded[0]


@cache
def _cache_folder() -> Path | None:
    """The first place that can be written, if any."""
    sources = [*sorted(Path(__file__).parent.glob("*.py")), *map(_ENGINE.joinpath, _ALSO_COMPILED)]
    digest = hashlib.sha256(sys.version.encode())
    numba = find_spec("numba")
    # Numba keeps a cache for each path and time of the source, and for each version of its own.
    for file in (Path(__file__).with_name("streams.py"), Path(str(numba and numba.origin))):
        digest.update(f"{file} {file.stat().st_mtime}".encode())
    for source in sources:
        digest.update(source.read_bytes())
    for place in (_users_cache, _temporary_cache):
        with suppress(OSError, RuntimeError, KeyError):  # the last two if the user has no home
            folder = place() / digest.hexdigest()[:16]
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return folder
    return None


def _users_cache() -> Path:
    given = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    return Path(given or Path.home() / ".cache").absolute() / "clustersim"


def _temporary_cache() -> Path:
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    folder = Path(tempfile.gettempdir(), f"clustersim-{user}")
    folder.mkdir(0o700, exist_ok=True)
    if isinstance(user, int) and folder.lstat().st_uid != user:
        raise PermissionError("code is not loaded from another user's folder")
    return folder


def _compile_apart(folder: Path) -> None:
    """Compile in a child process. If that fails, `load` compiles here, where errors are seen."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(_ENGINE.parents[1]), *sys.path])}
    with suppress(OSError), (folder / "lock").open("w") as lock:
        if sys.platform != "win32":  # there each process compiles; numba writes its files whole
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_compiled():
            command = [sys.executable, "-P", "-m", __name__, str(folder)]
            quiet = subprocess.DEVNULL
            subprocess.run(command, env=environment, stdin=quiet, stdout=quiet, stderr=quiet)


def _compiled(folder: Path | None) -> RunEvents:
    import numba

    from simulator.engine.compiled.jit import OPTIONS
    from simulator.engine.compiled.streams import run_events

    signature = numba.int64(numba.typeof(empty_state()), numba.int64)
    users_own, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        jit = numba.njit(signature, cache=bool(folder), nogil=True, **OPTIONS)
        compiled: RunEvents = jit(run_events)
    finally:
        numba.config.CACHE_DIR = users_own
    return compiled


if __name__ == "__main__":
    _compiled(Path(sys.argv[1]))
    Path(sys.argv[1], _READY).touch()
