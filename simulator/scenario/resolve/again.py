"""A setup's job under another layout, without reading its cluster and its model again."""

import numpy as np

from schedules.job import Job
from simulator.scenario.resolve.post_training import trainer_gpus, with_post_training
from simulator.scenario.resolve.setup import Setup
from simulator.scenario.resolve.training import resolve_job
from simulator.scenario.schema.sections import JobSection


def resolved_again(setup: Setup, section: JobSection) -> Job:
    """The job that a section describes, with this setup's model, documents and GPUs."""
    job, gpu = setup.job, setup.hardware.gpu(setup.gpus[0])
    ranks, sites = trainer_gpus(section, len(setup.gpus)), job.sites
    if ranks != job.mesh.size:
        sites = len(np.unique(setup.hardware.sites_of(np.array(setup.gpus[:ranks]))))
    data = job.data if section.batch.documents else None  # or else it came from the responses
    job = resolve_job(section, job.model, gpu, ranks, job.seed, data, sites)
    return with_post_training(section, job, gpu, setup.source, [], setup.job.post_training)
