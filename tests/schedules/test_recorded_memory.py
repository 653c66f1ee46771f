"""Saved activations, the loss's peak and the step's peak, against PyTorch's own on fake tensors."""

import json
from fnmatch import fnmatchcase

import pytest
from helpers import DATA

from schedules.build.layers import ModelLayers
from simulator.scenario.resolve.setup import prepare
from simulator.simulation.jobs import simulate

RECORDS, DPO_RECORDS = (
    [json.loads(line) for line in (DATA / f"{name}-memory.jsonl").read_text().splitlines()]
    for name in ("framework", "dpo")
)

# The known misses: our figure over the recorded one, by a pattern of the records' names. Each is
# held to within 0.02, so a mend fails as a regression does. Then change its line, or delete it.
LOSS_MISSES = {
    # The recording also counts what else is made or freed during the loss, which our figure for
    # the loss leaves out. FSDP gathers and frees weights,
    "transformers llama3.1-8b [28]gpu *": 1.20,
    "torchtitan-0.2 llama3.1-8b [28]gpu tp1 1x8192 *": 1.09,
    "torchtitan-0.2 llama3.1-8b 8gpu tp2 *": 1.06,
    "torchtitan-0.2 llama3.1-8b [28]gpu tp1 1x1024 *": 2.23,
    "torchtitan-0.2 qwen3-32b *": 1.26,
    "torchtitan-0.2 qwen3-235b-a22b *": 1.19,
    "torchtitan-0.2 deepseek-v3 *": 0.25,
    # autocast frees its copies of checkpointed layers,
    "transformers * 1gpu * master_dtype=fp32 recompute=full": 1.16,
    # and with few tokens the head's gradient outweighs the logits.
    "transformers * 1x512 fused master_dtype=none": 0.66,
    "transformers * 1x512 fused master_dtype=fp32": 0.58,
}


def each_record_with(figure):
    """Compiled runs recorded only what a layer saves."""
    records = [each for each in RECORDS if each.get(figure)]
    return pytest.mark.parametrize("record", records, ids=[each["name"] for each in records])


def expected_ratio(record, misses, tolerance):
    for pattern, ratio in misses.items():
        if fnmatchcase(record["name"], pattern):
            return pytest.approx(ratio, abs=0.02)
    return pytest.approx(1, abs=tolerance)


def setup_of(record):
    """With the fused kernels that the recorded releases have."""
    training = record["scenario"]["training"]
    fusions = ["optimizer"] * (record["adam"] == "fused")
    fusions += ["norm"] * (training["framework"] == "torchtitan-0.2")
    return prepare(record["scenario"], {"training.fusions": fusions})


def layers_of(job):
    _, _, (_, middle), _, (_, head) = ModelLayers(job).stage(range(3), first=True, last=True)
    return middle, head


@each_record_with("layer_saved_bytes")
def test_a_layer_saves_what_was_recorded(record):
    job = setup_of(record).job
    layer, _ = layers_of(job)
    is_checkpointed = job.recompute != "none"
    saved = layer.input_bytes + layer.kept_bytes if is_checkpointed else layer.saved_bytes
    assert saved == pytest.approx(record["layer_saved_bytes"], rel=0.05)


@each_record_with("loss_forward_peak_bytes")
def test_the_loss_peaks_as_was_recorded(record):
    job = setup_of(record).job
    _, head = layers_of(job)
    loss = head.parts[-1]
    ((backward,),) = loss.backward
    model = job.model
    copy = 2 * model.vocab * model.hidden * job.autocasts  # autocast's, of the head's weight
    peak = max(record["loss_forward_peak_bytes"], record["loss_backward_peak_bytes"])
    ours = loss.saved_bytes + backward.workspace_bytes + copy
    assert ours / peak == expected_ratio(record, LOSS_MISSES, 0.05)


@each_record_with("peak_bytes")
def test_the_step_peaks_as_was_recorded(record):
    ours = sum(simulate(setup_of(record)).fullest.peak)
    assert ours / record["peak_bytes"] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("record", DPO_RECORDS, ids=[each["name"] for each in DPO_RECORDS])
def test_dpo_peaks_as_in_trl(record):
    ours = sum(simulate(prepare(record["scenario"])).fullest.peak)
    assert ours / record["peak_bytes"] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("pattern", LOSS_MISSES)
def test_a_known_miss_names_a_record(pattern):
    assert any(fnmatchcase(each["name"], pattern) for each in RECORDS)
