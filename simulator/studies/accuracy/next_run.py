"""Which factors some runs cannot tell apart, and which one run would help most."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from schedules.frameworks.registry import beyond_the_framework
from simulator.errors import ScenarioError
from simulator.outcome.trust.shares import factor_shares
from simulator.scenario.resolve.setup import Setup
from simulator.scenario.schema.calibration import FACTORS
from simulator.simulation.jobs import Progress
from simulator.studies.accuracy.calibration import settings_of
from simulator.studies.accuracy.run_tables import Run
from simulator.studies.accuracy.validation import predict
from simulator.studies.workers import Failure
from topologies.network import Floats

# The fit's own priors hold most factors near 1. These are wide, to show what the runs alone say.
_WIDE = 0.3  # the standard deviation of a factor's logarithm
_NOISE = 0.02  # and of a measured time's
_SETTLED = 0.06  # a factor is determined if its deviation is below this
_LEAST_SHARE = 0.02  # of a step; a factor that scales less is not exercised by it
_WORTHWHILE = 0.05  # the least share of the doubt that another run must remove
NCCL_TEST = "all_reduce_perf -b 16M -e 8G -f 2"


def _covariance(shares: Floats, held: Collection[str]) -> Floats:
    prior = np.array([_NOISE if name in held else _WIDE for name in FACTORS])
    return np.linalg.inv(shares.T @ shares / _NOISE**2 + np.diag(prior**-2))


def undetermined(shares: Floats, held: Collection[str]) -> dict[str, list[str]]:
    """The factors that the runs depend on but cannot separate, and those they hardly depend on."""
    is_open = np.diag(_covariance(shares, held)) > _SETTLED**2
    is_used = shares.max(axis=0, initial=0) >= _LEAST_SHARE
    return {
        "not_told_apart": [name for name, x in zip(FACTORS, is_open & is_used) if x],
        "not_exercised": [name for name, x in zip(FACTORS, is_open & ~is_used) if x],
    }


def next_run(
    run: Run, shares: Floats, factors: Floats, held: Collection[str], progress: Progress
) -> dict[str, Any] | None:
    """The variant of a run, or the test of the network, that would remove most of the doubt.

    Each variant is simulated, and counts only if the framework can run it and it fits.
    """
    if not any(undetermined(shares, held).values()):
        return None
    # A factor matters by its share of the user's steps, and a little for jobs that are yet to come.
    weights = shares.mean(axis=0) + 0.1
    doubts = weights * np.diag(_covariance(shares, held))

    options: list[tuple[Floats, dict[str, Any]]] = []
    calibrated = settings_of(factors)
    setup = run.setup(calibrated)
    variants = [
        (changes, variant)
        for changes in _variants(setup)
        if (variant := _runnable(run, changes | calibrated, setup))
    ]
    jobs = [(run, changes | calibrated) for changes, _ in variants]
    for (changes, variant), result in zip(variants, predict(jobs, progress, "choosing a next run")):
        if not isinstance(result, Failure) and result["memory_verdict"] == "fits":
            settings = [f"{key}={value}" for key, value in changes.items()]
            offer: dict[str, Any] = {"kind": "run", "like": run.id, "settings": settings}
            options.append((factor_shares(variant, result["breakdown_s"]), offer))
    tier = "network" if setup.axes_across_domains else "scale_up"
    if tier not in held and len(setup.gpus) > 1:
        offer = {"kind": "nccl-tests", "command": NCCL_TEST, "gpus": len(setup.gpus)}
        options.append((np.eye(len(FACTORS))[FACTORS.index(tier)], offer))

    best, most = None, _WORTHWHILE * doubts.sum()
    for own, offer in options:
        gains = doubts - weights * np.diag(_covariance(np.vstack([shares, own]), held))
        if gains.sum() > most:
            best, most = offer | {"measures": FACTORS[int(np.argmax(gains / doubts))]}, gains.sum()
    return best


def _variants(setup: Setup) -> Iterator[dict[str, int]]:
    """Changes that shift the step towards one factor, and need no more GPUs."""
    job = setup.job
    if setup.neighbours or not job.model.has_shape:
        return
    replicas, sequences = job.mesh.dp, job.global_batch
    if job.micro > 1:  # more attention, for as many tokens a microbatch
        batch = {"batch.micro": 1, "batch.global": sequences // job.micro}
        yield {"batch.seq_len": job.seq_len * min(job.micro, 8), **batch}
    else:
        yield {"batch.seq_len": job.seq_len * 2}
    yield {"batch.seq_len": job.seq_len // 4}  # less attention
    if job.micro > 1:  # small kernels, which wait for the host
        yield {"batch.seq_len": job.seq_len // 4, **batch}
    if job.microbatches > job.mesh.pp:  # the gradients' traffic and the optimizer weigh more
        yield {"batch.global": replicas * job.micro * job.mesh.pp}


def _runnable(run: Run, overrides: dict[str, Any], original: Setup) -> Setup | None:
    try:
        setup = run.setup(overrides)
    except ScenarioError:
        return None
    is_warned_of = {w.key for w in setup.warnings} - {w.key for w in original.warnings}
    cannot_run = any(beyond_the_framework(setup.job, setup.pipeline.name))
    return None if is_warned_of or cannot_run else setup
