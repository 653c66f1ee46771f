"""A scenario being put together from another tool's file, with what is still unknown."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from simulator.errors import ScenarioError, printable
from simulator.importers.shell.unknowns import Unresolved, Unset
from simulator.scenario.read.source import Source, load
from simulator.scenario.resolve.setup import prepare
from simulator.scenario.schema import sections as schema
from simulator.scenario.schema.fields import GAP, validated

DEFAULT_CLUSTER = "dgx-h100"
# Sets a key from a function that finds its value, as `Draft.put` does.
Put = Callable[[str, Callable[[], Any]], None]


@dataclass(frozen=True)
class Imported:
    """A finished import: the scenario, and what was unknown, assumed or left out."""

    source: str
    scenario: dict[str, Any]
    comments: dict[str, str]  # by dotted key
    gaps: dict[str, str]  # by dotted key: why it is unknown
    unresolved: list[str]  # parts of the file that may hide more settings
    assumed: list[str]
    not_modelled: list[str]
    ignored: list[str]  # with no bearing on speed or memory
    problems: list[str]  # for which `run` would refuse the scenario


@dataclass
class Draft:
    """The scenario keys and the notes that an importer has collected so far."""

    source: str
    overrides: dict[str, Any]
    settings: schema.Scenario  # the overrides, read
    values: dict[str, Any] = field(default_factory=dict)
    comments: dict[str, str] = field(default_factory=dict)
    gaps: dict[str, str] = field(default_factory=dict)
    unresolved: list[str] = field(default_factory=list)
    assumed: list[str] = field(default_factory=list)
    not_modelled: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)

    def put(self, key: str, find: Callable[[], Any], comment: str = "") -> None:
        """Set a key, or leave a gap if `find` cannot say. None leaves the key out."""
        if self.setting(key) is not None:
            self.values[key] = self.setting(key)
            with suppress(Unresolved, ScenarioError):
                find()  # only so that what it consults counts as read
            return
        try:
            value = find()
        except Unresolved as reason:
            self.values[key], self.gaps[key] = GAP, reason.args[0]
            return
        if value is not None:
            self.values[key], self.comments[key] = value, comment

    def get(self, key: str, default: Any = None) -> Any:
        if key in self.gaps:
            raise Unresolved(f"follows from {key}")
        value = self.setting(key)
        return self.values.get(key, default) if value is None else value

    def may_exceed_one(self, axis: str) -> bool:
        """Whether an axis's degree of parallelism is over 1, or is a gap."""
        value = self.values.get(f"parallel.{axis}", 1)
        return bool(value == GAP or value > 1)

    def note_unknown_flags(self, reasons: Iterable[str]) -> None:
        """Note words of a command that may hold flags, by why each is unknown."""
        for why in reasons:
            self.unresolved.append(why)
            if not isinstance(why, Unset):  # for which bash too would give no flags
                self.not_modelled.append(f"any flags in a word that is unknown: {why}")

    def setting(self, key: str) -> Any:
        section: Any = self.settings
        for name in key.replace("global", "global_").split("."):
            section = section and section.given().get(name)
        return section


def citing(draft: Draft, asked: list[str], cite: Callable[[list[str]], str], default: str) -> Put:
    """A `Put` that names, in each key's comment, the settings from which its value came.

    The file's reader adds each name that it is asked for to `asked`. `cite` spells those that the
    file has, and `default` is the comment if it has none.
    """

    def put(key: str, find: Callable[[], Any]) -> None:
        before = len(asked)
        draft.put(key, find)
        draft.comments[key] = cite(list(dict.fromkeys(asked[before:]))) or default

    return put


def start(source: str, overrides: Mapping[str, Any]) -> Draft:
    """Begin a draft from the user's overrides, with a name and a default cluster."""
    # A bare `cluster` would replace the whole table, and lose the number of GPUs.
    given = {
        "cluster.preset" if key == "cluster" and isinstance(value, str) else key: value
        for key, value in overrides.items()
    }
    loaded = load({}, given)
    with loaded.locating():
        draft = Draft(source, given, validated(schema.Scenario, loaded.data))
    draft.put("name", lambda: source.replace("\\", "/").rpartition("/")[2])
    assume_cluster(draft, DEFAULT_CLUSTER)
    return draft


def assume_cluster(draft: Draft, preset: str) -> None:
    """Take this cluster, in place of any that was assumed before, unless the user has set one."""
    if not (draft.setting("cluster.preset") or draft.setting("cluster.graph")):
        draft.put("cluster.preset", lambda: preset, "assumed")
        others = [note for note in draft.assumed if not note.startswith("cluster.preset")]
        draft.assumed = [f"cluster.preset is {preset}: the file names no hardware", *others]


def missing(why: str) -> Any:
    """Raise Unresolved for a value that the file does not give. It fits in an expression."""
    raise Unresolved(why)


def finish(draft: Draft) -> Imported:
    """Apply the overrides to a draft and, if no gaps remain, check it as `run` would."""
    values = {key: value for key, value in draft.values.items() if draft.setting(key) is None}
    if draft.setting("model.preset"):  # which supplies what the file does not
        values = {k: v for k, v in values.items() if not (k.startswith("model.") and v == GAP)}
    if draft.not_modelled:
        shown = (printable(each[:200]) for each in draft.not_modelled)
        values["not_modelled"] = list(dict.fromkeys(shown))
    loaded = load(values, draft.overrides)
    order = ["name", "model", "cluster", "batch", "parallel", "training"]
    scenario = {key: loaded.data[key] for key in order if key in loaded.data} | loaded.data
    keys = dict(leaves(scenario, ""))
    gaps = {key: why for key, why in draft.gaps.items() if keys.get(key) == GAP}
    problems: list[str] = []
    if not gaps:
        try:
            prepare(Source(scenario))
        except ScenarioError as error:
            problems = [" ".join(str(each).replace("\n ", ";").split()) for each in error.problems]
    comments = draft.comments | dict.fromkeys(loaded.overridden, "--set") | gaps
    lists = draft.unresolved, draft.assumed, draft.not_modelled, draft.ignored
    unresolved, assumed, not_modelled, ignored = (list(dict.fromkeys(each)) for each in lists)
    return Imported(
        draft.source, scenario, comments, gaps, unresolved, assumed, not_modelled, ignored, problems
    )


def leaves(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """The values of nested tables, by dotted key."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
