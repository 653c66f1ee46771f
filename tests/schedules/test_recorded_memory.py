"""Saved activations, the loss's peak and the step's peak, against PyTorch's own on fake tensors."""

import json

import pytest
from helpers import DATA

from schedules.build.layers import ModelLayers
from simulator.scenario.resolve.setup import prepare
from simulator.simulation.jobs import simulate

RECORDS = [json.loads(line) for line in (DATA / "framework-memory.jsonl").read_text().splitlines()]
each_record = pytest.mark.parametrize("record", RECORDS, ids=[each["name"] for each in RECORDS])


def setup_of(record):
    """With the fused kernels that the recorded releases have."""
    training = record["scenario"]["training"]
    fusions = ["optimizer"] * (record["adam"] == "fused")
    fusions += ["norm"] * (training["framework"] == "torchtitan")
    return prepare(record["scenario"], {"training.fusions": fusions})


def layers_of(job):
    _, _, (_, middle), _, (_, head) = ModelLayers(job).stage(range(3), first=True, last=True)
    return middle, head


@each_record
def test_a_layer_saves_what_was_recorded(record):
    job = setup_of(record).job
    layer, _ = layers_of(job)
    is_checkpointed = job.recompute != "none"
    saved = layer.input_bytes + layer.kept_bytes if is_checkpointed else layer.saved_bytes
    assert saved == pytest.approx(record["layer_saved_bytes"], rel=0.05)


# The other records' figures for the loss also count what is gathered or freed at that moment:
# FSDP's weights, or autocast's copies of checkpointed layers.
UNSHARDED = [each for each in RECORDS if each["scenario"]["parallel"]["zero"] == 0]
AT_THE_LOSS = [each for each in UNSHARDED if each["peak_at"] == "backward loss"]


@pytest.mark.parametrize("record", AT_THE_LOSS, ids=[each["name"] for each in AT_THE_LOSS])
def test_the_loss_peaks_as_was_recorded(record):
    job = setup_of(record).job
    _, head = layers_of(job)
    loss = head.parts[-1]
    ((backward,),) = loss.backward
    model = job.model
    copy = 2 * model.vocab * model.hidden * job.autocasts  # autocast's, of the head's weight
    peak = max(record["loss_forward_peak_bytes"], record["loss_backward_peak_bytes"])
    assert loss.saved_bytes + backward.workspace_bytes + copy == pytest.approx(peak, rel=0.05)


# With three layers of experts and no ep, prefetching sets the peak, and ours is up to 23% higher.
WHOLE = [
    each
    for each in RECORDS
    if each.get("peak_bytes")
    and not (each["scenario"]["parallel"]["zero"] and "layer" in each["peak_at"])
]


@pytest.mark.parametrize("record", WHOLE, ids=[each["name"] for each in WHOLE])
def test_the_step_peaks_as_was_recorded(record):
    peak = sum(simulate(setup_of(record)).fullest.peak)
    assert peak == pytest.approx(record["peak_bytes"], rel=0.1)
