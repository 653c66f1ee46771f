"""Turns a request from the page into its answer. The server and the widget both call `respond`."""

import os
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from threading import Lock
from time import monotonic
from typing import Any

from simulator.errors import Problem, ScenarioError, printable, refuse, refuse_file, suggest
from simulator.outcome.described import DescribedOutcome
from simulator.playground.cluster import cluster_data
from simulator.playground.controls import Lesson
from simulator.playground.fixes import way_out
from simulator.playground.lessons import LESSONS
from simulator.playground.own import lesson_of, lesson_over, renamed
from simulator.scenario.read import yaml_text
from simulator.scenario.read.source import Given, Overrides, load, shipped
from simulator.scenario.resolve.setup import prepare
from simulator.scenario.resolve.spelled_out import resolved_scenario
from simulator.simulation.jobs import Progress, simulate
from simulator.studies.variants import Grid
from simulator.units import format_bytes, format_time, shown
from simulator.views import ranges
from simulator.views.data.facts import facts_of, time_name
from simulator.views.html.timeline_data import timeline_data
from simulator.views.words import counted, layout_of, percent, verdict_words

Message = dict[str, Any]
Lessons = Mapping[str, Lesson]

_QUIET_S = 0.25  # before the first report of progress, and between two
_MOST_FAULTS = 3  # that are named beside the layout
_SUMMARY_KEYS = ("step_time_s", "step_time_range_s", "breakdown_s", "peak_memory_bytes")
# Runs would only slow each other down, and each may need most of the memory.
_one_at_a_time = Lock()


class _ReplacedError(Exception):
    """Ends a run whose answer is no longer wanted."""


def offered(
    scenario: Given | None, overrides: Overrides | None = None, grid: Grid | None = None
) -> tuple[Lessons, str]:
    """The lessons to offer, and the one to open on. `scenario` may be a lesson's name.

    A scenario gets a control for each key of `grid`, or without one, controls for its usual keys.
    """
    if scenario is None or (isinstance(scenario, str) and scenario.lower() in LESSONS):
        if overrides or grid:
            fix = "use its controls, or name a scenario"
            raise refuse("", "a lesson's keys cannot be overridden", fix)
        return LESSONS, (scenario or next(iter(LESSONS))).lower()
    if isinstance(scenario, str) and not os.path.exists(scenario):
        near = get_close_matches(scenario.lower(), [*LESSONS, *shipped()], n=1)
        if near and near[0] in LESSONS:
            cause = "is not a lesson, a file or a shipped scenario"
            raise refuse_file(scenario, cause, f"did you mean {near[0]}?")
    source = load(scenario, overrides)
    if overrides and "name" not in source.overridden:
        source = source.changed(renamed(source.name, overrides))
    own = lesson_over(source, grid) if grid else lesson_of(source)
    return {own.name: own, **LESSONS}, own.name


def catalogue(lessons: Lessons, first: str) -> Message:
    """What the page needs to draw its tabs and controls."""
    return {
        "first": first,
        "lessons": [
            {
                "name": lesson.name,
                "title": lesson.title,
                "job": lesson.job,
                "look_for": lesson.look_for,
                "controls": [
                    {**vars(control), "options": list(control.options)}
                    for control in lesson.controls
                ],
            }
            for lesson in lessons.values()
        ],
    }


def respond(
    lessons: Lessons, request: Any, send: Callable[[Message], None], is_wanted: Callable[[], bool]
) -> None:
    """Send any reports of `progress`, and then an `answer` or the `problems` that prevent one.

    A request has a `lesson`, and `values` by control. Once `is_wanted` returns false, the run stops
    where it next reports progress, and nothing more is sent.
    """
    reported_s = monotonic()

    def progress(doing: str, done: float | None) -> None:
        nonlocal reported_s
        if not is_wanted():
            raise _ReplacedError
        # A phase of unknown length reports only once, so that report is never left out.
        if done is None or monotonic() - reported_s > _QUIET_S:
            reported_s = monotonic()
            send({"progress": {"doing": doing, "done": done}})

    lesson = None
    try:
        lesson, values = _read(lessons, request)
        while not _one_at_a_time.acquire(timeout=_QUIET_S):
            progress("waiting for another run to end", None)
        try:
            answer = _answer(lesson, values, progress)
        except ScenarioError as error:  # its own fixes may name what no control offers
            *others, last = (problem._replace(fix="") for problem in error.problems)
            fix = way_out(lesson, values, error.problems[0], progress)
            raise ScenarioError(*others, last._replace(fix=fix)) from None
        finally:
            _one_at_a_time.release()
        send({"answer": answer})
    except ScenarioError as error:
        send({"problems": [_in_words(problem, lesson) for problem in error.problems]})
    except _ReplacedError:
        pass
    except Exception as error:  # a bug of ours: the page must not wait for ever
        failure = Problem("", f"the simulator failed ({type(error).__name__})", "change a setting")
        send({"problems": [_in_words(failure, lesson)]})
        raise


def _in_words(problem: Problem, lesson: Lesson | None) -> Message:
    label = lesson.label_of(problem.key) if lesson else problem.key
    return {"cause": ": ".join(filter(None, (label, problem.cause))), "fix": problem.fix}


def _read(lessons: Lessons, request: Any) -> tuple[Lesson, dict[str, str]]:
    if not isinstance(request, dict) or not set(request) <= {"lesson", "values"}:
        raise refuse("", "this is not a request", "send a lesson, and values for its controls")
    name, values = request.get("lesson"), request.get("values", {})
    if not isinstance(name, str) or name not in lessons:
        raise refuse("", f"there is no lesson {shown(name)}", suggest(str(name)[:80], lessons))
    if not isinstance(values, dict):
        raise refuse("values", "should be a table", "give a value for each control")
    return lessons[name], lessons[name].chosen(values)


def _answer(lesson: Lesson, values: dict[str, str], progress: Progress) -> Message:
    progress("reading the scenario", None)
    source = lesson.source.changed(lesson.overrides(values))
    # In the middle of a lesson, `auto` could stop for a second to load the compiled replay.
    engine = "auto" if lesson.is_own else "simpy"
    setup = prepare(source)
    outcome = simulate(setup, progress=progress, engine=engine)
    progress("finding the critical path", None)
    figures = _figures(outcome.jobs[0], lesson)
    progress("drawing the timeline", None)
    timeline = timeline_data(outcome)
    progress("drawing the cluster", None)
    return {
        "values": values,
        **figures,
        "check": lesson.explain and lesson.explain(values, outcome.jobs[0])._asdict(),
        "timeline": timeline,
        "cluster": cluster_data(outcome),
        # Spelled out, a user's scenario names its files by paths that hold wherever it is saved.
        "scenario": yaml_text.dump(
            resolved_scenario(outcome.setup) if lesson.is_own else source.data
        ),
    }


def _figures(outcome: DescribedOutcome, lesson: Lesson) -> Message:
    facts, focus = facts_of(outcome), lesson.focus
    summary, usable = facts.summary, facts.summary["usable_memory_bytes"]
    verdict, span = verdict_words(summary), ranges.step_span(summary)
    focused = next((share for share in facts.time if share.key == focus), None)
    healthy_s = summary.get("healthy_step_time_s")
    faults = [printable(fault["what"]) for fault in summary.get("faults", ())]
    if len(faults) > _MOST_FAULTS:
        faults = [f"{len(faults):,} faults"]
    where = f" in {format_bytes(max(usable, 0))}" if usable else ""
    if outcome.host_memory.verdict != "fits":
        where = " in host memory"
    return {
        **{key: summary[key] for key in (*_SUMMARY_KEYS, "usable_memory_bytes")},
        "step": "aborted" if outcome.abort else format_time(summary["step_time_s"]),
        "range": f"{span} {ranges.ODDS}" * bool(span),
        "healthy": format_time(healthy_s) if healthy_s else "",
        "focus": focus
        and {
            "name": time_name(focus),
            "share": percent(focused.share if focused else 0),
        },
        "time": [share._asdict() for share in facts.time],
        "peak": format_bytes(summary["peak_memory_bytes"]),
        "verdict": verdict.name + where,
        "tone": verdict.tone,
        "memory": [share._asdict() for share in facts.memory],
        "layout": " · ".join([counted(outcome.gpus, "GPU"), *layout_of(outcome.setup), *faults]),
        "warnings": [
            *([summary["abort"]["reason"]] if outcome.abort else []),
            *(_in_words(warning, lesson)["cause"] for warning in outcome.warnings),
        ],
    }
