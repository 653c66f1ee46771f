"""The lines of a report that describe the job."""

from pathlib import Path
from typing import Any

from schedules.build.batches import sample_of, step_lengths
from schedules.job import Job
from schedules.post_training_keys import PostTraining
from simulator.outcome.recorded import RecordedOutcome
from simulator.scenario.resolve.setup import Setup
from simulator.units import format_bytes, format_count, format_time
from simulator.views.words import (
    counted,
    layout_of,
    method_of,
    training_of,
)

Summary = dict[str, Any]


def job_rows(setup: Setup, summary: Summary) -> dict[str, list[str]]:
    """The lines of the description that only a scenario's job has."""
    job, rows = setup.job, {}
    rows["Model"] = [counted(job.model.layers, "layer")]
    if summary["parameters"]:
        rows["Model"].insert(0, f"{format_count(summary['parameters'])} parameters")
    at_most = "up to " * (job.packing == "padded" and job.data is not None)
    sequences = counted(job.global_batch, "sequence")
    rows["Batch"] = [
        sequences + (f" of {at_most}{job.seq_len:,} tokens" if job.seq_len else ""),
        *([_documents(job)] if job.data else []),
        f"{counted(job.microbatches, 'microbatch')} of {job.micro:,}",
    ]
    if (post := job.post_training) and post.generation:
        rows["Batch"] = _responses(job, post)
    elif post and post.sequences_per_example > 1:
        rows["Batch"][0] += ", in pairs"
    if method := method_of(job):
        rows["Method"] = method
    rows["Layout"] = layout_of(setup)
    if search := summary.get("schedule_search"):
        rows["Search"] = _search_words(search, summary["step_time_s"])
    if job.model.has_shape:
        rows["Train"] = training_of(job)
    return rows


def _responses(job: Job, post: PostTraining) -> list[str]:
    lengths = step_lengths(job) - post.prompt_len
    tokens = counted(round(float(lengths.mean())), "token")
    if lengths.min() < lengths.max():
        tokens += f" on average, and at most {lengths.max():,}"
    return [
        f"{counted(job.global_batch, 'response')} of {tokens}",
        f"prompts of {post.prompt_len:,}",
        counted(job.global_batch // post.update_batch, "update"),
    ]


def _documents(job: Job) -> str:
    sample = sample_of(job)
    documents = counted(round(len(sample.lengths) / sample.steps), "document")
    return f"{documents} in the mean step, {job.packing}; the longest has {sample.lengths.max():,}"


def _search_words(search: Summary, step_s: float) -> list[str]:
    parts = []
    if (named := search["best_named"]) == search["chosen"]:
        parts.append("no order that was found is quicker than this named schedule")
    elif named:
        gain = 1 - step_s / search["best_named_step_time_s"]
        parts.append(f"{gain:.1%} shorter than {named}, the best named schedule that fits")
    else:
        parts.append("no named schedule fits")
    if bound_s := search["lower_bound_s"]:
        parts.append(f"{step_s / bound_s - 1:.1%} above the lower bound of {format_time(bound_s)}")
    if limit := search["memory_limit_bytes"]:
        parts.append(f"limit {format_bytes(limit)}")
    return parts


def recording_rows(outcome: RecordedOutcome) -> dict[str, list[str]]:
    """The lines of the description that only a recorded job has."""
    recording, resizing = outcome.setup.recording, outcome.setup.resizing
    source = [Path(recording.file).name, f"rank {recording.rank:,} of {recording.gpus:,}"]
    source += [recording.device] * bool(recording.device)
    step = [counted(round(recording.launches), "kernel")]
    step.append(counted(round(sum(recording.collectives.values())), "collective"))
    if parameters := recording.header.parameters:
        step.insert(0, f"{format_count(parameters)} parameters")
    if resizing.gpus != recording.gpus:
        step.append(
            f"data parallelism × {resizing.gpus / recording.gpus:g}, at the same batch a GPU"
        )
    return {"Source": source, "Job": step}
