"""Why the step takes as long as it does, in a few sentences.

Costs are the mean rank's, as in the breakdown, and the critical path says where they come from. The
path alone would mislead: it runs wholly through a transfer that only just outlasts the compute
beside it.
"""

from collections.abc import Iterator
from typing import NamedTuple

from schedules.build.loads import is_balanced, spread_load, spread_of
from schedules.documents import RUN_STEPS
from schedules.job import Job
from schedules.layers.experts import Experts
from schedules.ops import AXES
from simulator.engine.inputs import NS
from simulator.faults.injection import named
from simulator.outcome.across_sites import across_sites
from simulator.outcome.described import DescribedOutcome
from simulator.outcome.ranks import RankFigures
from simulator.outcome.simulated import SimulatedOutcome
from simulator.outcome.slow_phases import phase_sentences
from simulator.scenario.resolve.setup import Setup
from simulator.units import format_time
from topologies.hardware.cluster import Cluster

_NOTABLE, _VISIBLE = 0.03, 0.005  # of the step
_LOSSES = 3
_WORK = ("compute", "recompute", "optimizer", "host")  # what a rank does without other ranks

Loss = tuple[float, str]  # a share of the step, and a sentence on it


class _Shares(NamedTuple):
    """Shares of the step. Waiting for the host is `host` here, and no part of `waiting`."""

    mean: dict[str, float]
    path: dict[str, float]
    busiest: int
    most_work: float  # which is the busiest rank's
    experts: float  # waiting for the busiest expert rank, which computes on the path

    @property
    def fill(self) -> float:
        """The path's compute beyond the busiest rank's, done while that rank waits for others."""
        return _work(self.path) - self.most_work - self.experts

    @property
    def uneven(self) -> float:
        return self.most_work - _work(self.mean)


def explain(outcome: SimulatedOutcome) -> list[str]:
    """How much of the step is work, then the largest losses. It suggests no changes."""
    if outcome.abort or not outcome.step_time_s:
        return []
    shares, phases, uneven, remarks = _shares(outcome), [], [], []
    if isinstance(outcome, DescribedOutcome):
        phases, uneven = phase_sentences(outcome), _imbalance(outcome)
        remarks = _routing(outcome) + _whole_weights(outcome.setup.job) + _which_steps(outcome)
        remarks += across_sites(outcome) + _across_racks(outcome.setup)
    own = [*_traffic_losses(shares, outcome), *_work_losses(shares), *_idle_losses(shares, outcome)]
    notable = sorted((loss for loss in own if loss[0] >= _NOTABLE), reverse=True)
    losses = [*_outside_losses(outcome), *uneven, *notable]
    return [*phases, _opening(shares), *(f"{text}." for _, text in losses[:_LOSSES]), *remarks]


def _imbalance(outcome: DescribedOutcome) -> list[Loss]:
    """What uneven documents cost, against the same work spread evenly."""
    if not outcome.even_step_s:
        return []
    step_s = outcome.healthy_step_s or outcome.alone_step_s or outcome.step_time_s
    added = step_s / outcome.even_step_s - 1
    if added < _VISIBLE:
        return [(added, "Uneven documents add under 1% to the step")]
    even = format_time(outcome.even_step_s)
    text = f"Uneven documents add {added:.0%} to the step, which would take {even} with even work"
    return [(added, text)]


def _routing(outcome: DescribedOutcome) -> list[str]:
    """What the answer takes the experts' loads to be, and what waiting for them costs."""
    job, share = outcome.setup.job, outcome.mean_expert_wait_s / outcome.step_time_s
    if not job.model.uses("experts") or job.mesh.ep == 1:
        return []
    cost = f"{share:.0%}" if share >= 0.01 else "under 1%"
    waiting = f" Waiting for its experts takes {cost} of the step." * (share > 0)
    return [routing_words(job) + waiting]


def routing_words(job: Job) -> str:
    """The experts' loads, in a sentence that says whether they were assumed."""
    routing, spread = job.model.sizes_of(Experts).routing, spread_of(job)
    if job.capacity_factor:
        return f"Every expert is padded or cut to {job.capacity_factor:g} times the mean load."
    if is_balanced(job):
        return "Routing is taken to be balanced, which a real router is not unless it is forced."
    said = [f"the hottest expert gets {routing.skew:g} times the mean load"] * (routing.skew > 1)
    said += [f"the experts' loads vary by {spread:.0%}"] * bool(spread)
    if (busiest := spread_load(job).busiest) > 1 and routing.skew == 1:
        said.append(f"the busiest of {job.mesh.ep} ranks gets {busiest:.2f} times the mean")
    how = "uneven"
    if spread and routing.spread is None:
        how = "assumed to be uneven (model.routing.spread; 0 is forced balance)"
    return f"Routing is {how}: {', and '.join(said)}."


def _which_steps(outcome: DescribedOutcome) -> list[str]:
    """Which step each figure belongs to, where steps differ."""
    said = []
    if outcome.draws:
        shown = format_time(outcome.span_ns / NS / outcome.steps)
        part = "shows a sample"
        if outcome.setup.job.diloco:
            part = "and the links' use show a synchronisation"
        said.append(f"Times are the mean step's. The timeline {part}, at {shown} a step.")
    if outcome.at_worst is not outcome:
        said.append(f"Memory is that of the worst step in a run of {RUN_STEPS:,}.")
    return [" ".join(said)] if said else []


def _whole_weights(job: Job) -> list[str]:
    """Why sharding the weights saves less than one would expect, or nothing."""
    is_sharded = job.gathers_weights and job.mesh.replicas(False) > 1 and job.model.has_weights
    if not (is_sharded and job.mesh.pp > 1 and job.framework.sharding.defers_in_pipeline):
        return []
    return [
        f"ZeRO-{job.zero} saves less memory here than usual: under a pipeline,"
        f" {job.framework.name} keeps a stage's whole weights and gradients between microbatches,"
        " beside their shards."
    ]


def _across_racks(setup: Setup) -> list[str]:
    """Which of the busiest groups leave their scale-up domain, where that is a whole rack."""
    cluster = setup.hardware.described
    if not isinstance(cluster, Cluster) or (cluster.gpus_per_domain or 0) <= cluster.gpus_per_node:
        return []
    if not (axes := [axis for axis in ("tp", "cp", "ep") if axis in setup.axes_across_domains]):
        return []
    return [
        f"Some {' and '.join(axes)} groups span racks, so part of their traffic crosses the NICs:"
        f" the job has at most {cluster.gpus_per_domain} GPUs in each rack's NVLink domain."
    ]


def _shares(outcome: SimulatedOutcome) -> _Shares:
    def of_step(times_s: dict[str, float]) -> dict[str, float]:
        return {name: time_s / outcome.step_time_s for name, time_s in times_s.items()}

    def work_s(rank: RankFigures) -> float:
        return _work(outcome.breakdown_s(rank) | {"host": outcome.host_wait_s(rank)})

    busiest = max(outcome.classes, key=work_s)
    most_work = work_s(busiest) / outcome.step_time_s
    mean = of_step(outcome.mean_breakdown_s | {"host": outcome.mean_host_wait_s})
    mean["waiting"] -= mean["host"] + (experts := outcome.mean_expert_wait_s / outcome.step_time_s)
    path = of_step(outcome.critical_path_s)
    path["host"] = path.pop("waiting")
    return _Shares(mean, path, busiest.rank, most_work, experts)


def _work(parts: dict[str, float]) -> float:
    return sum(parts[kind] for kind in _WORK)


def _opening(shares: _Shares) -> str:
    text = f"The mean rank is busy for {_work(shares.mean) - shares.mean['host']:.0%} of the step"
    if shares.fill <= -_NOTABLE:
        return f"{text}. Some of its traffic outlasts the compute beside it, and sets the pace."
    traffic = round(100 * sum(shares.path[axis] for axis in AXES))
    host = round(100 * shares.path["host"])
    parts = {"computing": 100 - traffic - host, "traffic": traffic, "waiting for the host": host}
    *most, last = (f"{share}% {name}" for name, share in parts.items() if share > 0)
    make_up = f"{', '.join(most)} and {last}" if most else last.replace("100%", "all")
    return f"{text}, and the critical path is {make_up}."


def _outside_losses(outcome: SimulatedOutcome) -> Iterator[Loss]:
    if outcome.struck and outcome.healthy_step_s:
        added, names = outcome.step_time_s / outcome.healthy_step_s - 1, named(outcome.struck)
        cause = f"The faults ({names}) add" if outcome.struck[1:] else f"The fault ({names}) adds"
        yield added, f"{cause} {f'{added:.0%}' if added >= 0.01 else 'under 1%'} to the step"
    if outcome.alone_step_s:
        added = outcome.step_time_s / outcome.alone_step_s - 1
        if added >= _NOTABLE:
            yield added, f"Sharing links with other jobs adds {added:.0%} to the step"


def _traffic_losses(shares: _Shares, outcome: SimulatedOutcome) -> Iterator[Loss]:
    for axis in AXES:
        name = outcome.traffic_name(axis)
        if (kinds := outcome.transfer_kinds.get(axis)) and kinds != ["offload"]:
            name += f" ({', '.join(kinds)})"
        exposed = shares.mean[axis]
        yield exposed, f"Waiting for {name} takes {exposed:.0%} of the step"


def _work_losses(shares: _Shares) -> Iterator[Loss]:
    redone, optimizer, host = (shares.mean[kind] for kind in ("recompute", "optimizer", "host"))
    yield redone, f"Recomputation takes {redone:.0%} of the step, and saves memory"
    yield optimizer, f"The optimizer takes {optimizer:.0%} of the step"
    yield host, f"Waiting for the host to launch kernels takes {host:.0%} of the step"


def _from_slowed_gpus(shares: _Shares, outcome: SimulatedOutcome) -> float:
    """The part of the uneven load that the same run does not have without its faults."""
    if not outcome.healthy or not outcome.healthy.step_time_s:
        return 0
    if not any(effect.slows_gpus for _, effect in outcome.struck):
        return 0
    own_s = _shares(outcome.healthy).uneven * outcome.healthy.step_time_s
    return max(shares.uneven - own_s / outcome.step_time_s, 0)


def _idle_losses(shares: _Shares, outcome: SimulatedOutcome) -> Iterator[Loss]:
    pipeline = outcome.microbatches > 0 and outcome.placed.workload.pipelined
    slowed = _from_slowed_gpus(shares, outcome)
    bubble, fill, uneven = shares.mean["bubble"], shares.fill, shares.uneven
    if outcome.writings:  # the waits for the tail and for the other pool have their own sentences
        yield bubble, f"The pipeline's bubble takes {bubble:.0%} of the step"
        return
    if pipeline:
        text = f"The pipeline's bubble takes {bubble:.0%} of the step"
        most_work = f" (rank {shares.busiest} has the most work)" * (slowed < _VISIBLE)
        # What is left is traffic on the path beyond the mean rank's own.
        causes = {
            "filling and draining": fill,
            f"uneven stages{most_work}": uneven - slowed,
            f"waiting for the straggler (rank {shares.busiest})": slowed,
            "other ranks' traffic": bubble - fill - uneven,
        }
        if shares.mean["waiting"] < _VISIBLE and min(causes.values()) > -_VISIBLE:
            large = sorted((c for c in causes if causes[c] >= _VISIBLE), key=lambda c: -causes[c])
            parts = [f"{causes[cause]:.0%} from {cause}" for cause in large]
            text += f", all from {large[0]}" if len(large) == 1 else f": {', '.join(parts)}"
            yield bubble, text
            return
        yield bubble, text
    if uneven >= _NOTABLE:
        most = f"rank {shares.busiest} is busy for {shares.most_work:.0%} of the step"
        cause = "There is a straggler" if slowed > uneven / 2 else "The load is uneven"
        yield uneven, f"{cause}: {most}, and others wait for it"
    else:
        waiting = shares.mean["waiting"] + (0 if pipeline else bubble)
        yield waiting, f"Waiting for other ranks to be ready takes {waiting:.0%} of the step"
