"""A setup as a scenario again, with its presets and defaults spelled out.

Running it gives the same result. Keys that can do nothing in this job are left out.
"""

import json
import os
from math import isfinite
from typing import Any, Protocol

from schedules.keys import keys_of
from schedules.training import Training
from simulator.scenario.read.source import ScenarioData, Source
from simulator.scenario.resolve.hardware import Hardware
from simulator.scenario.resolve.idle_keys import unused_keys
from simulator.scenario.resolve.setup import Setup
from simulator.scenario.schema import sections as schema
from simulator.scenario.schema.calibration import Calibration
from topologies.hardware.cluster import Cluster


class OnCluster(Protocol):
    """What a setup has, whether its job is described or recorded."""

    @property
    def scenario(self) -> schema.Scenario: ...
    @property
    def source(self) -> Source: ...
    @property
    def hardware(self) -> Hardware: ...
    @property
    def calibration(self) -> Calibration: ...


def resolved_scenario(setup: Setup) -> ScenarioData:
    """The scenario that a summary stores."""
    jobs = [_job(each) for each in (setup, *setup.neighbours)]
    return resolved_around(setup, {"jobs": jobs} if setup.scenario.jobs else jobs[0])


def resolved_around(setup: OnCluster, job_keys: ScenarioData) -> ScenarioData:
    """A job's own keys, among those of its cluster and its run."""
    scenario, source = setup.scenario, setup.source
    keys: ScenarioData = {"version": schema.FORMAT_VERSION, "name": scenario.name or source.name}
    keys |= {"cluster": _cluster(setup), **job_keys}
    keys |= {"steps": scenario.steps, "seed": scenario.seed}
    if scenario.calibration.given():
        keys["calibration"] = setup.calibration.model_dump(exclude_none=True)
    if scenario.cost_model:  # only its name, so a run of this text asks for the model again
        keys["cost_model"] = str(scenario.cost_model)
    given = [
        name for name in ("faults", "timeout", "reliability", "not_modelled") if name in source.data
    ]
    keys |= {name: source.data[name] for name in given if getattr(scenario, name)}
    plain: ScenarioData = json.loads(json.dumps(keys, default=str))
    return plain


def resolved_job_keys(setup: Setup) -> ScenarioData:
    """The keys of this one job, as they stand in `resolved_scenario`."""
    plain: ScenarioData = json.loads(json.dumps(_job(setup), default=str))
    return plain


def _job(setup: Setup) -> ScenarioData:
    section, job, pipeline = setup.section, setup.job, setup.pipeline
    keys = {name: _dumped(getattr(section, name)) for name in ("batch", "parallel", "training")}
    keys["parallel"] |= {
        "zero": job.zero,
        "order": "-".join(job.mesh.order),
        **({"shard_group": job.mesh.shard_group} if job.mesh.shard_group else {}),
        "sequence_parallel": job.sequence_parallel,
        "cp_style": job.cp_style,
        "schedule": _schedule(setup),
        "virtual_stages": pipeline.chunks,
        "layer_split": pipeline.split,
    }
    keys["training"] |= keys_of(job, Training)
    if job.reduce_dtype == job.grad_dtype and "reduce_dtype" not in section.training.given():
        del keys["training"]["reduce_dtype"]  # so that it still follows a change to grad_dtype
    if documents := section.batch.documents:
        keys["batch"]["documents"] = _lengths(documents, "batch.documents", setup.source)
    if (post := job.post_training) and (given := section.post_training):
        own = keys["post_training"] = keys_of(post)
        if given.responses:
            own["responses"] = _lengths(given.responses, "post_training.responses", setup.source)
        if post.teacher:
            own["teacher"] = post.teacher.keys if post.teacher.has_shape else _dumped(given.teacher)
    model = job.model.keys if job.model.has_shape else _dumped(section.model)
    keys = {"name": setup.name, "model": model, **keys}
    for key, condition in unused_keys(job).items():
        if not condition.quiet or setup.source.ships(key):
            _remove(keys, key)
    if section.placement.given():
        keys["placement"] = _dumped(section.placement)
    return keys | ({"start": section.start} if section.start else {})


def _lengths(section: schema.Documents, key: str, source: Source) -> Any:
    if isinstance(section.lengths, str | os.PathLike):
        return {"lengths": os.path.abspath(source.file(f"{key}.lengths", section.lengths))}
    return _dumped(section)


def _remove(keys: Any, key: str) -> None:
    name, _, rest = key.partition(".")
    for table in keys if isinstance(keys, list) else [keys]:
        if rest:
            _remove(table.get(name, {}), rest)
        else:
            table.pop(name, None)


def _dumped(section: Any) -> Any:
    return section.model_dump(by_alias=True, exclude_none=True, warnings=False)


def _schedule(setup: Setup) -> Any:
    given = setup.section.parallel.schedule
    if callable(given) or isinstance(given, list):
        return [",".join(map(str, order)) for order in setup.pipeline.orders]
    if str(given).lower().endswith(".csv") or isinstance(given, os.PathLike):
        return os.path.abspath(setup.source.file("parallel.schedule", given))
    return setup.pipeline.name


def _cluster(setup: OnCluster) -> ScenarioData:
    section, cluster = setup.scenario.cluster, setup.hardware.described
    keys: ScenarioData = section.model_dump(exclude_unset=True, exclude={"graph"}, warnings=False)
    if not section.fabric.oversubscription:
        keys.get("fabric", {}).pop("oversubscription", None)
    if isinstance(cluster, Cluster):
        gpu = cluster.gpu
        figures = {
            "flops": gpu.flops,
            "memory": gpu.memory_bytes,
            "memory_bandwidth": gpu.memory_bandwidth,
            **({"power_limit": gpu.power_limit_w} if gpu.power_limit_w else {}),
        }
        links = {
            "nics_per_node": cluster.nics_per_node,
            "nic_bandwidth": cluster.nic.bandwidth,
            "scale_up_bandwidth": cluster.scale_up.bandwidth,
        }
        if cluster.gpus_per_node == 1 and not section.scale_up_bandwidth:
            del links["scale_up_bandwidth"]
        if cluster.fabric.shape and not cluster.has_several_pods:  # no NIC is used
            del links["nics_per_node"], links["nic_bandwidth"]
        shape = {"shape": cluster.fabric.shape} if cluster.fabric.shape else {}
        return keys | {
            "gpus_per_node": cluster.gpus_per_node,
            **{name: x for name, x in links.items() if isfinite(x)},
            "gpu": {"name": gpu.name, **{name: x for name, x in figures.items() if isfinite(x)}},
            "fabric": keys.get("fabric", {})
            | {"kind": cluster.fabric.kind, "routing": section.fabric.routing, **shape},
        }
    if isinstance(section.graph, str | os.PathLike):
        return keys | {"graph": os.path.abspath(setup.source.file("cluster.graph", section.graph))}
    from simulator.scenario.read.graph_files import node_link_data
    from simulator.scenario.read.graphs import own_graph, portable

    graph = portable(own_graph(section.graph, setup.source, []))
    return keys | {"graph": node_link_data(graph)}
