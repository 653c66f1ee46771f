"""The playground as a static site: the same page, and a file with the answer to each setting."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import product
from math import prod

from simulator.errors import refuse
from simulator.playground import assets
from simulator.playground.answers import Lessons, Message, catalogue, respond
from simulator.playground.controls import Lesson
from simulator.playground.private import without_paths
from simulator.simulation.jobs import Progress
from simulator.studies.workers import Failure, finished
from simulator.views.html.timeline_data import packed

Setting = tuple[Lesson, dict[str, str]]  # a lesson, and the value of each of its controls

NAMES = ("index.html", "playground.js", "playground.css", "answers/*.js")
MOST_OWN_SETTINGS = 500  # each may take seconds to simulate, and megabytes to store


def settings_of(lessons: Lessons) -> list[Setting]:
    """List every setting of every lesson. A user's scenario that has too many is refused."""
    for lesson in lessons.values():
        count = prod(len(control.options) for control in lesson.controls)
        if lesson.is_own and count > MOST_OWN_SETTINGS:
            cause = f"the scenario's controls have {count:,} settings, and a site holds"
            fix = "choose fewer keys and values, as in --vary parallel.zero=0,1,2,3"
            raise refuse("--out", f"{cause} at most {MOST_OWN_SETTINGS} of them", fix)
    return [setting for lesson in lessons.values() for setting in _settings(lesson)]


def _settings(lesson: Lesson) -> Iterator[Setting]:
    names = [control.name for control in lesson.controls]
    for values in product(*(control.options for control in lesson.controls)):
        yield lesson, dict(zip(names, values))


def page_files(lessons: Lessons, first: str) -> dict[str, str]:
    """Return the page's files by name. It loads an answer's file when it shows that setting."""
    return assets.page(catalogue(lessons, first), "files.js")


def answer_files(
    settings: Sequence[Setting], workers: int | None, progress: Progress
) -> dict[str, str]:
    """Simulate these settings in worker processes, and return their files by name."""
    files: dict[str, str] = {}
    with closing(finished(_answer_script, settings, workers)) as results:
        for index, script in results:
            if isinstance(script, Failure):
                lesson, values = settings[index]
                setting = ", ".join(map("=".join, values.items()))
                fix = "use fewer --workers, or leave that value out of --vary"
                raise refuse(lesson.title, f"the run at {setting}: {script.reason}", fix)
            files[_answer_name(settings[index])] = script
            progress(f"simulating {len(settings):,} settings", len(files) / len(settings))
    return files


def _answer_name(setting: Setting) -> str:
    """Name a setting's file by the place of each value, as files.js does."""
    lesson, values = setting
    places = (list(each.options).index(values[each.name]) for each in lesson.controls)
    return f"answers/{'-'.join([lesson.name, *map(str, places)])}.js"


def _answer_script(setting: Setting) -> str:
    """Simulate a setting. The reply is a script, since a page opened from a file cannot fetch."""
    lesson, values = setting
    messages: list[Message] = []
    request = {"lesson": lesson.name, "values": values}
    respond({lesson.name: lesson}, request, messages.append, lambda: True)
    reply = without_paths(messages[-1], lesson) if lesson.is_own else messages[-1]
    return f"document.currentScript.reply = {json.dumps(packed(reply | request))};\n"
