"""The Trainer's and TRL's defaults and peaks, against the installed packages' own."""

import json

import pytest
from helpers import DATA, GB, summary

from schedules.kernels import BYTES
from schedules.parts import Weight
from schedules.policies.model_state import stored_bytes
from simulator.scenario.resolve.setup import prepare

RECORDS = [json.loads(line) for line in (DATA / "trainers.jsonl").read_text().splitlines()]
EACH_RECORD = pytest.mark.parametrize("record", RECORDS, ids=[each["name"] for each in RECORDS])
JOB = {
    "model": {"preset": "llama3.2-1b", "layers": 2},
    "cluster": {"preset": "dgx-h100", "gpus": 2},
    "batch": {"global": 2, "seq_len": 16384},
}


@EACH_RECORD
def test_a_bare_job_has_the_recorded_defaults(record):
    job, found = prepare(record["scenario"]).job, record["defaults"]
    matrix, layers = Weight("any", (2, 2)), job.framework.layers
    assert stored_bytes(job, matrix) == BYTES[found["trained"]]
    assert stored_bytes(job, matrix._replace(trained=not job.lora)) == BYTES[found["table"]]
    assert job.moment_dtype == found["moments"]
    assert job.fuses("optimizer") == found["fused_adam"]
    assert job.recompute == ("full" if found["recomputes"] else "none")
    assert job.loss == ("fused-linear" if found["loss_tile"] else "plain")
    assert list(layers.loss_tile or ()) == (found["loss_tile"] or [])
    assert layers.stacks_experts != found["experts_are_linear"]


@EACH_RECORD
def test_a_bare_job_has_the_recorded_peak(record):
    ours = summary(record["scenario"])["peak_memory_bytes"]
    assert ours == pytest.approx(record["peak_bytes"], rel=0.02)


@pytest.mark.parametrize("name", ["transformers", "transformers-4", "trl", "pytorch"])
@pytest.mark.parametrize("sharding", [None, "deepspeed"])
@pytest.mark.parametrize(("zero", "lora"), [(0, None), (3, None), (3, {"rank": 8})])
def test_a_bare_job_draws_no_warning(name, sharding, zero, lora):
    training = {"framework": name, "sharding": sharding, "lora": lora}
    assert not prepare(JOB | {"training": training, "parallel": {"zero": zero}}).warnings


@pytest.mark.parametrize(
    "keys",
    [{"parallel.zero": 3}, {"training.sharding": "deepspeed"}, {"training.precision": "fp16"}],
)
def test_fsdp_deepspeed_and_fp16_keep_fp32_weights(keys):
    assert prepare(JOB | {"training.framework": "transformers"}, keys).job.master_dtype == "fp32"


@pytest.mark.parametrize(("name", "expert_bytes"), [("transformers", 2), ("transformers-4", 0.52)])
def test_bitsandbytes_leaves_stacked_experts_unquantized(name, expert_bytes):
    def parameters(experts):
        model = {"preset": "mixtral-8x7b", "layers": 1, "experts": experts}
        training = {"framework": name, "lora": {"base": "nf4"}}
        return summary(JOB | {"model": model, "training": training})["memory_bytes"]["parameters"]

    added = 8 * 3 * 4096 * 14336 * expert_bytes
    assert parameters(16) - parameters(8) == pytest.approx(added, rel=0.02)


def test_pytorch_and_the_trainer_on_deepspeed_copy_the_logits_to_fp32():
    """F.cross_entropy's backward holds the log-softmax and two gradients, all in fp32."""
    for training in (
        {"framework": "pytorch"},
        {"framework": "transformers", "sharding": "deepspeed"},
    ):
        few, many = (
            summary(
                JOB | {"training": training}, {"batch.seq_len": n, "training.recompute": "full"}
            )
            for n in (16384, 32768)
        )
        added = many["peak_memory_bytes"] - few["peak_memory_bytes"]
        assert added == pytest.approx(12 * 16384 * 128256, abs=1 * GB)


def test_ranges_rest_on_the_runs_of_the_same_kernels():
    for name in "transformers", "transformers-4", "trl":
        evidence = summary(JOB, {"training.framework": name, "cluster.preset": "dgx-a100"})[
            "evidence"
        ]
        assert "like this job: a dense model under transformers," in evidence
