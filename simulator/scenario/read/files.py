"""Reading and writing users' files."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from simulator.errors import Problem, ScenarioError, refuse_file

MAX_SCENARIO_BYTES = 256 * 2**10
_FENCE = re.compile(r"^[ \t]*+```\w*+ *+$", re.M)  # of text copied from a chat or a README


def read_text(path: Path, limit_bytes: int = MAX_SCENARIO_BYTES) -> str:
    """Read a file in UTF-8, UTF-16 or Windows' Latin encoding, with any line ends."""
    try:
        with path.open("rb") as file:
            _check_size(os.fstat(file.fileno()).st_size, str(path), limit_bytes)
            raw = file.read(limit_bytes + 1)
    except ScenarioError:
        raise
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None
    return decoded(raw, str(path), limit_bytes)


def decoded(raw: bytes, name: str, limit_bytes: int = MAX_SCENARIO_BYTES) -> str:
    """Decode a user's bytes, and normalise line ends. `name` stands for them in messages."""
    from ftfy import guess_bytes  # slow to import, and a shipped scenario does not need it

    _check_size(len(raw), name, limit_bytes)
    try:
        text = guess_bytes(raw)[0].removeprefix("\ufeff")
    except UnicodeDecodeError:
        raise refuse_file(name, "is cut short, or is not a text file", "save it as UTF-8") from None
    if "\0" in text:
        cause = "is not a text file, or is UTF-16 with no byte-order mark"
        raise refuse_file(name, cause, "save it as UTF-8")
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
    return _FENCE.sub("", text) if "```" in text else text


def as_unicode(text: str) -> str:
    r"""Decode, as UTF-8, the bytes of an argument or file name that the locale could not decode.

    Python keeps such bytes as surrogates, which no file or plot can hold.

    >>> as_unicode("caf\udcc3\udca9")
    'café'
    """
    try:
        return text.encode("utf-8", "surrogateescape").decode("utf-8", "replace")
    except UnicodeEncodeError:
        return text.encode("utf-8", "replace").decode("utf-8")


def as_path(text: str) -> Path:
    """Return the path that a text names, in UTF-8 if the locale cannot encode it."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        text = os.fsdecode(text.encode("utf-8", "replace"))
    return Path(text)


def _check_size(size_bytes: int, name: str, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        cause = f"is over the limit of {limit_bytes:,} bytes"
        raise refuse_file(name, cause, "check that it is the right file")


def read_json(path: Path, limit_bytes: int) -> Any:
    """Read a JSON file of at most `limit_bytes`."""
    return parse_json(read_text(path, limit_bytes), str(path))


def parse_json(text: str, name: str) -> Any:
    """Parse strict JSON, and refuse a key that is given twice."""

    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise ScenarioError(Problem(key[:60], "is given twice", "keep one of them", name))
        return found

    if not text.strip():
        raise refuse_file(name, "is empty", "check that it is the right file")
    try:
        return json.loads(text, object_pairs_hook=table)
    except ScenarioError:
        raise
    except json.JSONDecodeError as error:
        cause, name = f"is not valid JSON: {error.msg}", f"{name}:{error.lineno}"
    except (RecursionError, ValueError):
        cause = "is nested too deeply, or holds too long a number"
    fix = "check its brackets and quotes; JSON takes no comments or trailing commas"
    raise refuse_file(name, cause, fix)


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """Yield a temporary path, whose file replaces `path` only if the writing succeeds."""
    partial = path.with_name(f".{path.stem}.{os.getpid()}{path.suffix}")
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        raise unwritable(path, error) from None
    finally:
        with suppress(OSError):  # it has been moved, or could never be made
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    """Write text as UTF-8, so that the file appears whole or not at all."""
    with written_whole(path) as partial:
        partial.write_text(as_unicode(text), encoding="utf-8")


def prepare_folder(folder: Path | None) -> None:
    """Make the folder, if any, and try writing to it, so that a failure comes before the work."""
    if folder is None:
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        probe = folder / f".clustersim.{os.getpid()}"
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise unwritable(folder, error) from None


def unreadable(path: Path, error: OSError | ValueError) -> ScenarioError:
    """Make the error for a path that could not be read."""
    reason = getattr(error, "strerror", None) or str(error)
    return refuse_file(path, f"cannot be read ({reason.lower()})", "check the path")


def unwritable(path: Path, error: OSError) -> ScenarioError:
    """Make the error for a path that could not be written."""
    cause = f"cannot be written ({(error.strerror or str(error)).lower()})"
    return refuse_file(path, cause, "choose another path")
