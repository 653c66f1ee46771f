"""A short name for everything that decides a sweep's rows."""

import json
import marshal
import pickle
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from simulator.cost.constants import Constants
from simulator.cost.model import CostModel
from simulator.scenario.read.source import Source, is_graph, load
from simulator.studies.variants import Grid, named_files
from simulator.version import VERSION


def fingerprint_of(source: Source, grid: Grid) -> str:
    """Hash the scenario, the grid, and the files and the code that they name."""
    files = list(named_files(source).values())
    for key, values in grid.items():
        files += [path for value in values for path in named_files(load({key: value})).values()]
    described = [source.data, list(grid.items()), list(map(_digest, files)), VERSION]
    text = json.dumps(_plain(described, {}), sort_keys=True)
    # With a letter in front, no reader takes it for a number.
    return "s" + sha256(text.encode()).hexdigest()[:16]


def _digest(path: Path) -> str:
    try:
        return sha256((path / "config.json" if path.is_dir() else path).read_bytes()).hexdigest()
    except OSError:
        return ""  # each point will say so


def _plain(value: Any, seen: dict[int, Any]) -> Any:
    """Describe a value as JSON that is the same in every process."""
    if is_graph(value):
        value = [list(value.nodes(data=True)), list(value.edges(data=True)), value.graph]
    if isinstance(value, dict):
        return {str(key): _plain(item, seen) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, seen) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, str | int | float | Path | ModuleType | None):
        return repr(value)
    if id(value) in seen:  # code may refer to itself
        return list(seen).index(id(value))
    seen[id(value)] = value
    if (parts := _parts(value)) is not None:
        return _plain(parts, seen)
    try:
        return sha256(pickle.dumps(value, 4)).hexdigest()  # an array's repr leaves out its middle
    except (pickle.PicklingError, TypeError, AttributeError):
        return repr(value)


def _parts(value: Any) -> Any:
    """List what decides how a user's schedule or cost model behaves. Other values have no parts."""
    if isinstance(value, CostModel | Constants):
        return [type(value), value.state() if isinstance(value, CostModel) else value.values]
    if isinstance(value, type) and issubclass(value, CostModel):
        own = (base for base in value.__mro__ if base not in CostModel.__mro__)
        members = (item for base in own for item in vars(base).items())
        return [item for item in members if item[0] == "__init__" or item[0][:2] != "__"]
    if isinstance(value, FunctionType):
        bare = _bare(value.__code__)
        used = {name: value.__globals__.get(name) for name in _names(bare)}
        closed_over = [cell.cell_contents for cell in value.__closure__ or ()]
        is_ours = str(value.__module__).partition(".")[0] in ("simulator", "schedules")
        return [marshal.dumps(bare, 2).hex(), closed_over, value.__defaults__, is_ours or used]
    if isinstance(value, property | cached_property):
        return [value.fget if isinstance(value, property) else value.func]
    return getattr(value, "__wrapped__", None) and [value.__wrapped__]


def _bare(code: CodeType) -> CodeType:
    """Take the file's name and the line out of code, so that moving it changes nothing."""
    inner = (_bare(each) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_filename="", co_firstlineno=1, co_consts=tuple(inner))


def _names(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]
