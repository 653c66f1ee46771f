"""The public functions. docs/api.md is their manual.

So that `run` starts quickly, each of the others imports what it alone needs.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from simulator.cost.model import CostModel as CostModel
from simulator.engine.choice import check_engine, no_progress
from simulator.engine.inputs import Conditions, Placed
from simulator.interpreter import gc_paused
from simulator.outcome.simulated import SimulatedOutcome
from simulator.result import Result
from simulator.scenario.read.files import read_text
from simulator.scenario.read.source import Given, Overrides, load
from simulator.scenario.resolve.clusters import hardware_of
from simulator.scenario.resolve.hardware import Hardware
from simulator.scenario.resolve.setup import prepare
from simulator.scenario.schema import forms
from simulator.scenario.schema.fields import argument, validated
from simulator.scenario.schema.sections import Scenario
from simulator.simulation.placed import run_jobs
from simulator.simulation.sources import prepare_any, simulate_any
from simulator.studies.advice.fitting import fitting_advice

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

    from simulator.exporters.chakra import ChakraFiles
    from simulator.importers.cluster.importer import ImportedCluster
    from simulator.importers.draft import Imported
    from simulator.playground.widget import Playground
    from simulator.simulation.collectives import Timing
    from simulator.simulation.handwritten import Programs
    from simulator.simulation.streams import JobPrograms
    from simulator.studies.compare import Comparison
    from simulator.studies.goodput.result import Goodput
    from simulator.studies.plan.costs import Prices
    from simulator.studies.traces.result import Trace
    from simulator.studies.variants import Vary
    from topologies.graphs import Graph

ClusterLike: TypeAlias = "Mapping[str, Any] | Graph | str | PathLike[str]"  # text is a file's path
_Ops = TypeVar("_Ops", "JobPrograms", "ChakraFiles")


def run(
    scenario: Given, overrides: Overrides | None = None, *, fold: bool = True, engine: str = "auto"
) -> Result:
    """Simulate a scenario: a shipped one's name, a path, or a mapping.

    `overrides` sets dotted keys. With `fold=False` every rank is replayed, for the same answer.
    Each `engine` gives the same answer too: `simpy`, `compiled`, or `auto` for the quicker.

    >>> run("classroom-gpipe", {"batch.global": 4}).summary()["step_time_s"]
    0.021
    """
    adviser = partial(fitting_advice, engine=engine)
    setup = prepare_any(scenario, overrides)
    # Ops that are left out are priced when asked for, and a user's model may have changed by then.
    briefly = setup.scenario.cost_model is None
    return Result(simulate_any(setup, fold, engine=engine, adviser=adviser, briefly=briefly))


def explore(scenario: Given | None = None, overrides: Overrides | None = None) -> Playground:
    """The playground as a notebook widget. `scenario` may also be the name of a lesson.

    >>> explore("bubbles")  # doctest: +SKIP
    """
    if find_spec("anywidget") is None:
        fix = "pip install 'clustersim[notebooks]' and restart Jupyter, or run clustersim explore"
        raise ImportError(f"simulator.explore needs anywidget\n  fix: {fix}")
    from simulator.playground.answers import offered
    from simulator.playground.widget import Playground

    return Playground(*offered(scenario, overrides))


def compare(
    scenarios: Given | Sequence[Given], vary: Vary | None = None, overrides: Overrides | None = None
) -> Comparison:
    """Run a few scenarios, or one at each value in `vary`: a `table`, and `plot_timeline()`.

    >>> runs = compare("classroom-gpipe", {"parallel.schedule": ["naive", "1f1b"]})
    >>> runs.table["step_time_s"].tolist()
    [0.096, 0.033]
    """
    from simulator.studies.compare import Comparison, compared

    return Comparison(compared(scenarios, vary, overrides))


def sweep(
    scenario: Given,
    vary: Vary,
    overrides: Overrides | None = None,
    *,
    out: str | PathLike[str] | None = None,
    workers: int | None = None,
    dask: Any = None,
) -> DataFrame:
    """Simulate every combination of the values in `vary`: a row for each, with figures or a reason.

    Rows are saved to the CSV file `out` as they finish, and the same call resumes from it. The work
    runs in `workers` processes (one a core), or on `dask`, a `Client` or a scheduler's address.

    >>> sweep("classroom-gpipe", {"batch.global": [4, 8]}, workers=1)["step_time_s"].tolist()
    [0.021, 0.033]
    """
    from simulator.studies.sweep.study import swept, table_of

    return table_of(swept(scenario, vary, overrides, out, workers, dask))


def plot_sweep(
    table: DataFrame, figure: str = "step_time_s", kind: str = "line", ax: Axes | None = None
) -> Axes:
    """Draw one column of a sweep's table against its keys. `kind` is `line` or `heatmap`.

    >>> table = sweep("classroom-gpipe", {"batch.global": [4, 8]}, workers=1)
    >>> plot_sweep(table, "bubble_fraction").get_xlabel()
    'batch.global'
    """
    from simulator.studies.variants import named_rows
    from simulator.views.plots import sweep as sweep_plots

    return sweep_plots.plot_sweep(*named_rows(table, "sweep"), figure, kind, ax)


def plan(
    scenario: Given,
    overrides: Overrides | None = None,
    *,
    budget: float | str | None = None,
    top: int = 5,
    tokens: float | str | None = None,
    price: Prices = None,
    workers: int | None = None,
    any_layout: bool = False,
    vary: Vary | None = None,
) -> DataFrame:
    """Search for the best layouts, for at most `budget`. Keys that the scenario sets stay fixed.

    The budget is 45 s by default, and 4 minutes beyond 1,024 GPUs. The rows, best first, are the
    `top` quickest, those that need less memory, and the rule of thumb's. `tokens` adds days, and
    the `price` of a GPU-hour the cost. The table's `attrs["scenario"]` is the winner, ready to run.
    `any_layout` also searches what the framework cannot run. With `vary`, there is a row for each
    value, with its best layout under failures; `price` may then be a list, and the winners are in
    `attrs["scenarios"]`. Ctrl-C returns the best so far, with a warning.

    >>> table = plan("classroom-gpipe", {"parallel.schedule": None}, top=1, workers=1)
    >>> table.loc[0, "parallel.schedule"], bool(table.loc[0, "proven"])
    ('dualpipe', True)
    """
    from simulator.studies.plan.buying import planned_for_each
    from simulator.studies.plan.costs import prices_of
    from simulator.studies.plan.rows import rows_of, table_of
    from simulator.studies.plan.study import Request, planned

    source, request = (
        load(scenario, overrides),
        Request(budget, top, tokens, None, workers, any_layout),
    )
    if vary:
        name, each, interrupted = planned_for_each(source, vary, request, price)
        winners = [choice.plan and choice.plan.winner for choice in each]
        table = table_of([choice.row for choice in each], name=name, scenarios=winners)
    else:
        found = planned(source, request._replace(price=prices_of(price, 1)[0]))
        table = table_of(rows_of(found), name=found.name, scenario=found.winner)
        interrupted = found.interrupted
    if interrupted:
        warnings.warn("the search was interrupted, so this is its best so far", stacklevel=2)
    return table


def plot_plan(table: DataFrame, ax: Axes | None = None) -> Axes:
    """Draw a plan's table: step time against peak memory.

    >>> plot_plan(plan("classroom-gpipe", workers=1)).get_xlabel()
    'peak memory of the fullest GPU'
    """
    from simulator.studies.variants import named_rows
    from simulator.views.plots import plan as plan_plot

    return plan_plot.plot_plan(*named_rows(table, "plan"), ax)


def plot_schedules(
    scenario: Given, overrides: Overrides | None = None, ax: Axes | None = None
) -> Axes:
    """Draw step time against memory for every named schedule, and for `auto` at many limits.

    >>> plot_schedules("classroom-1f1b", {"batch.global": 4}).get_xlabel()
    'peak memory of the fullest GPU'
    """
    from simulator.simulation.auto.front import front_of
    from simulator.views.plots import schedules as drawing

    any_schedule = {"parallel.schedule": "auto", "parallel.virtual_stages": None}
    return drawing.plot_schedules(
        front_of(prepare(scenario, {**any_schedule, **(overrides or {})})), ax
    )


def goodput(scenario: Given, overrides: Overrides | None = None) -> Goodput:
    """Simulate a whole training run under the scenario's `reliability`, over many trials.

    >>> saves = {"failures": "none", "checkpoint": {"interval": "9min", "save": "1min"}}
    >>> round(goodput("classroom-ddp", {"reliability": saves}).summary()["goodput"], 3)
    0.9
    """
    from simulator.studies.goodput.result import Goodput
    from simulator.studies.goodput.study import study_of

    return Goodput(study_of(prepare_any(scenario, overrides)))


def trace(path: str | PathLike[str]) -> Trace:
    """Read a PyTorch profiler trace, or a folder with one for each rank.

    >>> run("classroom-ddp").write_rank_traces("traces")  # doctest: +SKIP
    >>> trace("traces").summary()["late_rank"]  # doctest: +SKIP
    """
    from simulator.measured.traces.run import read_run
    from simulator.studies.traces.result import Trace

    return Trace(read_run(Path(path), no_progress))


def diff(
    scenario: Given, path: str | PathLike[str], overrides: Overrides | None = None
) -> dict[str, Any]:
    """Set traces or a training log against a scenario: what `clustersim diff --json` prints.

    >>> diff("classroom-ddp", "traces")["causes"][0]["cause"]  # doctest: +SKIP
    """
    from simulator.studies.traces.diff.causes import diff_of

    return diff_of(prepare(scenario, overrides), Path(path), no_progress).summary


def export(scenario: Given, overrides: Overrides | None = None, *, to: str) -> dict[str, Any]:
    """What launches a scenario under megatron, torchtitan or deepspeed: its `text`, and `unsaid`.

    With `to="chakra"` it has `files`, which maps each name to bytes that are made when read.

    >>> export("gpt3-175b", to="deepspeed")["text"].splitlines()[1]
    '  "train_batch_size": 64,'
    """
    from simulator.exporters.chakra import ChakraFiles
    from simulator.exporters.export import launch_of, target_of
    from simulator.simulation.streams import programs_of

    if target_of(to) == "chakra":
        setup = prepare_any(scenario, overrides)
        return {"files": _warned(ChakraFiles(setup.name, programs_of(setup)))}
    return launch_of(prepare(scenario, overrides), to).summary()


def topology(cluster: ClusterLike) -> Graph:
    """The networkx graph of a scenario's `cluster` section, to look at or to edit.

    >>> topology({"preset": "dgx-h100", "gpus": 16}).edges["nic3", "leaf3"]["bandwidth"]
    50000000000.0
    """
    return hardware_of(cluster).portable_graph()


def import_cluster(
    files: str | PathLike[str] | Iterable[str | PathLike[str]],
    overrides: Overrides | None = None,
    *,
    hosts: str | None = None,
) -> ImportedCluster:
    """Read a real cluster's `graph` and `summary()` from the files that describe it.

    They are any of Slurm's topology and the output of ibnetdiscover and `nvidia-smi topo -m`.
    `overrides` sets the node's keys, such as `cluster.preset`. `hosts` is like `node[01-16]`.
    """
    from simulator.importers.cluster import importer

    paths = [files] if isinstance(files, str | PathLike) else files
    texts = [(read_text(Path(path), importer.MAX_FILE_BYTES), str(path)) for path in paths]
    return importer.import_cluster(texts, overrides, hosts)


def import_trainer(
    files: str | PathLike[str] | Iterable[str | PathLike[str]],
    overrides: Overrides | None = None,
    *,
    trainer: str | None = None,
) -> Imported:
    """Read a `scenario`, with its `gaps`, from the configs of a fine-tuning job.

    They are the Trainer's, TRL's, axolotl's or LLaMA-Factory's, and any of accelerate's,
    DeepSpeed's and peft's. `trainer` names TRL's, such as `dpo`, where the config does not show it.
    """
    from simulator.importers.trainer import job

    paths = [files] if isinstance(files, str | PathLike) else files
    texts = [(read_text(Path(path)), str(path)) for path in paths]
    return job.import_trainer(texts, overrides, {"TRAINER": trainer} if trainer else {})


def plot_topology(cluster: ClusterLike, ax: Axes | None = None) -> Axes:
    """Draw a `cluster` section or a graph. Where it is large, a box stands for several nodes.

    >>> ax = plot_topology({"preset": "dgx-h100", "gpus": 64})
    """
    from simulator.views.plots import topology as drawing

    return drawing.plot_topology(hardware_of(cluster).network(), ax)


def collective(
    kind: str,
    size: float | str,
    cluster: ClusterLike,
    ranks: Iterable[int] | None = None,
    *,
    algorithm: str | None = None,
) -> Timing:
    """Time one collective among `ranks` (by default all GPUs). `size` is the whole buffer.

    >>> cluster = {"preset": "ideal", "gpus": 8, "nic_bandwidth": "25GB/s"}
    >>> collective("all_reduce", "2GB", cluster).time_s
    0.14
    """
    from simulator.simulation.collectives import time_collective

    return time_collective(kind, size, hardware_of(cluster), ranks, algorithm)


def programs(scenario: Given, overrides: Overrides | None = None) -> JobPrograms:
    """Each rank's ops, to read, change and give to `replay` with their `cluster`.

    >>> job = programs("classroom-gpipe")
    >>> replay(job, job.cluster).summary()["step_time_s"]
    0.033
    """
    from simulator.simulation.streams import programs_of

    return _warned(programs_of(prepare_any(scenario, overrides)))


def _warned(found: _Ops) -> _Ops:
    for problem in found.warnings:
        warnings.warn(str(problem), stacklevel=3)
    return found


def replay(
    programs: Programs,
    topology: ClusterLike | Hardware,
    *,
    engine: str = "auto",
    cost_model: CostModel | type[CostModel] = CostModel,
    seed: int | None = None,
) -> Result:
    """Replay your own op streams on a networkx graph, or on a `cluster` section.

    `programs` has a list of ops for each rank; rank i runs on the graph's i-th GPU. `seed` draws
    the hashes of `ecmp`.

    >>> from simulator.ops import recv, send
    >>> cluster = {"preset": "ideal", "gpus": 2, "nic_bandwidth": "1GB/s"}
    >>> replay([[send("2GB", to=1)], [recv(0)]], cluster).summary()["step_time_s"]
    2.0
    """
    from simulator.simulation.handwritten import written_workload

    check_engine(engine)
    hardware = topology if isinstance(topology, Hardware) else hardware_of(topology)
    if seed is not None:
        drawn = validated(Scenario, {"cluster": "ideal", "seed": seed}).seed
        hardware = replace(hardware, routing=replace(hardware.routing, seed=drawn))
    costs = argument("cost_model", forms.cost_model, cost_model)
    with gc_paused():
        workload, steps, warmup_steps, _ = written = written_workload(programs, hardware.gpus)
        job = Placed(
            workload, np.arange(len(workload.program_of)), cost_model=written.priced_by(costs)
        )
        record = run_jobs(hardware.router(written.uses_hosts), [job], Conditions(), engine=engine)
    return Result(SimulatedOutcome("replay", record, job, steps=steps, warmup_steps=warmup_steps))
