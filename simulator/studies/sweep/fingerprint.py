"""A short name for everything that decides a sweep's rows."""

import json
import marshal
from hashlib import sha256
from pathlib import Path
from typing import Any

import networkx as nx

from simulator.scenario.read.source import Source, load
from simulator.studies.variants import Grid, named_files

FIRST_RELEASE = "0.1.0"
# Keys that shipped scenarios have gained since then, and that its fingerprints lack.
_ADDED_KEYS = {
    "deepseek-v3": ("training.framework", "training.fp8_scaling"),
    "gemma2-2b": ("training.loss",),
    "llama3-405b": ("training.overlap",),
}


def fingerprint_of(source: Source, grid: Grid, release: str) -> str:
    """Hash the scenario, the grid and the files that they name, as this release would."""
    files = list(named_files(source).values())
    for key, values in grid.items():
        files += [path for value in values for path in named_files(load({key: value})).values()]
    data = _as_first_shipped(source) if release == FIRST_RELEASE else source.data
    described = [data, list(grid.items()), list(map(_digest, files)), release]
    text = json.dumps(_plain(described), sort_keys=True)
    # With a letter in front, no reader takes it for a number.
    return "s" + sha256(text.encode()).hexdigest()[:16]


def _as_first_shipped(source: Source) -> dict[str, Any]:
    data = dict(source.data)
    for key in filter(source.ships, _ADDED_KEYS.get(source.name, ())):
        section, _, added = key.partition(".")
        if isinstance(table := data.get(section), dict):
            data[section] = {name: value for name, value in table.items() if name != added}
    return data


def _digest(path: Path) -> str:
    try:
        return sha256((path / "config.json" if path.is_dir() else path).read_bytes()).hexdigest()
    except OSError:
        return ""  # each point will say so


def _plain(value: Any) -> Any:
    if isinstance(value, nx.Graph):
        return _plain([list(value.nodes(data=True)), list(value.edges(data=True)), value.graph])
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if code := getattr(value, "__code__", None):  # a user's own schedule
        bare = code.replace(co_filename="", co_firstlineno=1)
        closed_over = [repr(cell.cell_contents) for cell in value.__closure__ or ()]
        return [marshal.dumps(bare, 2).hex(), closed_over, repr(value.__defaults__)]
    return repr(value)
