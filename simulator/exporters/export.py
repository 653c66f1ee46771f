"""Writes a scenario's launch, then imports it again to find what it could not say."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from schedules.build.loads import spread_matters, spread_of
from schedules.job import Job
from schedules.layers.experts import Experts
from schedules.ops import AXES
from schedules.pipelines.actions import Pair
from simulator.errors import Problem, ScenarioError, refuse
from simulator.exporters.registry import EXPORTERS, exporter_of
from simulator.importers.draft import leaves
from simulator.importers.registry import import_launch
from simulator.scenario.read.source import Source
from simulator.scenario.resolve.idle_keys import unused_keys
from simulator.scenario.resolve.setup import Setup, prepare
from simulator.scenario.resolve.spelled_out import resolved_job_keys, resolved_scenario
from simulator.scenario.schema.calibration import FACTORS
from simulator.scenario.schema.fields import argument, choose
from simulator.simulation.auto.choice import with_searched_schedules

# Keys that describe the data, and not the launch.
_OF_THE_DATA = ("batch.documents", "batch.packing", "model.routing.skew", "model.routing.spread")


@dataclass(frozen=True)
class Launch:
    """The file that launches a scenario."""

    framework: str
    text: str
    unsaid: list[Problem]  # how the launched job differs from the scenario's
    warnings: list[Problem]  # the scenario's own, under that framework
    in_script: list[str]  # what the user's training script must set, beside this file

    def summary(self) -> dict[str, Any]:
        """What `clustersim export --to … --json` prints."""
        return {
            "to": self.framework,
            "text": self.text,
            "unsaid": list(map(str, self.unsaid)),
            "in_script": self.in_script,
            "warnings": list(map(str, self.warnings)),
        }


def target_of(to: str) -> str:
    """What `--to` names: a framework, or Chakra's traces."""
    return argument("--to", lambda name: choose(name, (*EXPORTERS, "chakra")), to)


def can_launch(job: Job, framework: str) -> bool:
    """Only DeepSpeed's config leaves the loss to the training script, and none can generate."""
    post = job.post_training
    return not post or (framework == "deepspeed" and not post.generation)


def launch_of(setup: Setup, framework: str) -> Launch:
    """The nearest launch under one of `EXPORTERS`, whichever framework the scenario names."""
    framework = argument("--to", lambda name: choose(name, tuple(EXPORTERS)), framework)
    unsaid = []
    if post := setup.job.post_training:
        if not can_launch(setup.job, framework):
            cause = f"a launch for {framework} cannot run {post.method}, and would only pretrain"
            fix = "set the layout in your trainer's own config"
            fix += ", or use --to deepspeed" * can_launch(setup.job, "deepspeed")
            with setup.source.locating():
                raise refuse("jobs.0." * bool(setup.scenario.jobs) + "post_training", cause, fix)
        cause = f"{post.method} is for your training script to run, with this config"
        unsaid.append(Problem("post_training", cause))
        places = ["post_training", *["jobs.0.post_training"] * bool(setup.scenario.jobs)]
        setup = prepare(setup.source.changed(dict.fromkeys(places)))
    if exporter_of(stack := setup.job.framework) != framework:
        cause = f"is {stack.title}, and the job's time and memory differ under {framework}"
        fix = f"run it with --set training.framework={framework}"
        fix += ", and without training.sharding" * stack.borrows
        unsaid.append(Problem("training.framework", cause, fix))
        changes = {"framework": framework, "sharding": None}
        given = setup.section.training.given() if setup.scenario.jobs else {}
        places = ["training", *["jobs.0.training"] * bool(changes.keys() & given.keys())]
        keys = {f"{place}.{name}": value for place in places for name, value in changes.items()}
        setup = prepare(setup.source.changed(keys))
    setup = with_searched_schedules(setup)
    if setup.neighbours:
        unsaid.append(Problem("jobs", "this launches only the first job"))
    if setup.section.placement.given().get("nodes", "packed") != "packed":
        unsaid.append(Problem("placement.nodes", "is for your cluster's scheduler to arrange"))
    with setup.source.locating():
        written = EXPORTERS[framework].write(setup, _context(setup))
    unsaid += written.unsaid
    is_forced = spread_matters(setup.job) and setup.job.model.sizes_of(Experts).routing.spread == 0
    if is_forced and framework != "megatron":
        cause = "is 0, but this launch does not force the router to balance"
        unsaid.append(Problem("model.routing.spread", cause))
    named = tuple(f"{each.key}." for each in unsaid)
    differences = _differences(setup, framework, written.text)
    unsaid += [each for each in differences if not f"{each.key}.".startswith(named)]
    return Launch(framework, written.text, unsaid, setup.warnings, list(written.in_script))


def _context(setup: Setup) -> dict[str, Any]:
    """All that was given about the hardware, the data and the simulation."""
    scenario, whole = setup.scenario, resolved_scenario(setup)
    context: dict[str, Any] = {"name": setup.name}
    if isinstance(graph := whole["cluster"].get("graph"), str):
        context["cluster.graph"] = graph
    given = scenario.cluster.model_dump(
        exclude_unset=True, exclude={"gpus", "graph"}, warnings=False
    )
    context |= leaves(json.loads(json.dumps(given)), "cluster.")
    job = dict(leaves(resolved_job_keys(setup), ""))
    stated = dict(leaves(setup.source.data, ""))
    context |= {
        key: value
        for key, value in job.items()
        if key.startswith(_OF_THE_DATA) and (key in stated or key.startswith("batch."))
    }
    factors = {f"calibration.{name}": getattr(setup.calibration, name) for name in FACTORS}
    context |= {key: factor for key, factor in factors.items() if factor != 1}
    names = ("steps", "seed", "faults", "timeout", "reliability")
    return context | {
        name: whole[name] for name in names if name in whole and name in setup.source.data
    }


def _differences(setup: Setup, framework: str, text: str) -> Iterator[Problem]:
    try:
        imported = import_launch(framework, text, "the launch")
        if imported.gaps:
            yield from (Problem(key, f"{framework} cannot be told it") for key in imported.gaps)
            return
        launched = prepare(Source(imported.scenario))
    except ScenarioError as error:
        for each in error.problems:
            yield Problem(each.key, f"in the nearest launch, it {each.cause}")
        return
    ours, theirs = _job_keys(setup), _job_keys(launched)
    if setup.pipeline.orders == launched.pipeline.orders:
        theirs |= {key: ours.get(key) for key in ("parallel.schedule", "parallel.microbatch_group")}
    # A key that does nothing in one of the jobs differs only because some other key does.
    idle = tuple(f"{key}." for key in unused_keys(setup.job) | unused_keys(launched.job))
    for key in ours | theirs:
        if ours.get(key) != theirs.get(key) and not f"{key}.".startswith(idle):
            wanted, got = (_shown(each.get(key)) for each in (ours, theirs))
            yield Problem(key, f"is {wanted}, but the launch gives {got}")


def _job_keys(setup: Setup) -> dict[str, Any]:
    """The job's keys, with one spelling for each value."""
    job, own = setup.job, resolved_job_keys(setup)
    keys = dict(
        leaves({name: own[name] for name in ("model", "batch", "parallel", "training")}, "")
    )
    mesh = job.mesh
    keys |= {
        "cluster.gpus": mesh.size,
        "batch.global": job.global_batch,
        "parallel.dp": None,
        "training.sharding": job.framework.sharding.name,
        "parallel.order": "-".join(axis for axis in mesh.order if getattr(mesh, axis) > 1),
        "training.reduce_dtype": job.reduce_dtype,
        **{f"training.overlap.{axis}": axis in job.overlap for axis in AXES},
    }
    orders, layers = setup.pipeline.orders, job.model.layers
    keys["training.overlap.ep"] = any(isinstance(item, Pair) for order in orders for item in order)
    if "step" in job.cuda_graphs:  # which holds all of its parts
        keys["training.cuda_graphs"] = ["step"]
    if (job.offload_layers or 0) >= layers - 1 + job.model.mtp_layers:  # the last one's never go
        keys["training.offload_layers"] = None
    if keys.get("parallel.shard_group") == mesh.replicas(False):
        del keys["parallel.shard_group"]
    if job.model.uses("experts"):
        experts = job.model.sizes_of(Experts)
        # Shared experts are one MLP, however it is counted.
        width = keys.get("model.shared_expert_ffn_hidden") or experts.expert_ffn_hidden
        keys["model.shared_experts"] = None
        keys["model.shared_expert_ffn_hidden"] = experts.shared_experts * width
        keys["model.routing.spread"] = spread_of(job)
        keys["training.dispatcher"] = job.dispatcher
    return keys


def _shown(value: Any) -> str:
    text = "none" if value is None else value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= 60 else f"{text[:59]}…"
