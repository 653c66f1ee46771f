"""Keeps the folders of a teacher's machine out of what is published."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from simulator.playground.answers import Message
from simulator.playground.controls import Lesson
from simulator.scenario.read import yaml_text
from simulator.scenario.read.source import Source


def without_paths(reply: Message, lesson: Lesson) -> Message:
    """Cut each path in a reply down to its file's name, so a saved scenario looks beside itself."""
    folders = sorted(set(_folders(lesson)), key=len, reverse=True)
    pattern = re.compile("|".join(rf"(?<![\w.]){re.escape(each + os.sep)}" for each in folders))

    def cut(text: str) -> str:
        return os.path.basename(text) if _is_path(text) else pattern.sub("", text)

    if "answer" not in reply:
        return {"problems": _mapped(cut, reply["problems"])}
    # YAML may fold or escape a path, so the scenario is changed as data.
    answer, scenario = reply["answer"], yaml_text.parse(reply["answer"]["scenario"], "scenario")[0]
    changed = {"scenario": yaml_text.dump(_mapped(cut, scenario)), "values": answer["values"]}
    return {"answer": _mapped(cut, answer) | changed}


def _is_path(text: str) -> bool:
    return os.path.isabs(text) and os.path.exists(text)


def _folders(lesson: Lesson) -> Iterator[str]:
    """List the folders that a message may name, both as they were given and in full."""
    source = lesson.source
    given = [source.data, *(keys for each in lesson.controls for keys in each.options.values())]
    paths = [Path.home() / "file", Path.cwd() / "file", *filter(None, [source.path])]
    _mapped(lambda text: paths.extend(_meant_by(text, source)), given)
    for path in paths:
        for form in (str(path), os.path.abspath(path), os.path.realpath(path)):
            if (folder := os.path.dirname(form)).strip(os.sep):
                yield folder


def _meant_by(text: str, source: Source) -> list[Path]:
    """A path may be relative to the scenario's file, or to the working folder."""
    path = Path(os.path.expanduser(text))
    both = [path, source.path.parent / path] if source.path else [path]
    return [each for each in both if path.is_absolute() or os.path.exists(each)]


def _mapped(change: Callable[[str], Any], data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _mapped(change, value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_mapped(change, item) for item in data]
    return change(data) if isinstance(data, str) else data
