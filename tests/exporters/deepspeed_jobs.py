"""Seeded random jobs that DeepSpeed can run."""

from random import Random


def deepspeed_job(seed):
    pick = Random(seed).choice
    tp, cp, pp = pick([(1, 1, 1), (1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (2, 1, 2)])
    precision, micro = pick(["bf16", "bf16", "fp16", "fp32"]), pick([1, 2])
    zero = 1 if pp > 1 else pick([0, 1, 2, 3] if tp == 1 else [0, 1, 2])
    parallel = {"tp": tp, "cp": cp, "pp": pp, "zero": zero, "cp_style": "ulysses"}
    parallel |= {"sequence_parallel": pick([False, False, True])}
    parallel |= pick([{}, {"bucket_size": "40MB"} if zero < 3 else {}])
    training = {"framework": "deepspeed", "precision": precision}
    training |= pick([{}, {"overlap": {"dp": False}}])
    training |= pick([{}, {"recompute": "full"}, {"lora": {"rank": 4}}, {"loss": "fused-linear"}])
    training |= pick([{}, {"reduce_dtype": "fp32"}, {"grad_dtype": "fp32"}])
    offload = pick([[], [], ["optimizer"], ["optimizer", "parameters"]])[:zero]
    training["offload"] = offload[: 2 if zero == 3 else 1]
    if precision == "bf16" and zero:
        halves = {"master_dtype": "bf16"}
        both = halves | {"moment_dtype": "bf16"}
        training |= pick([{}, {}, halves if training["offload"] else both, both])
    if not training["offload"]:
        training |= pick([{}, {}, {"optimizer": "muon"}])
    model = {"preset": pick(["llama3.2-1b", "gpt2"]), "layers": 2}
    if pp == cp == tp == 1 and pick([False, True]):
        model, parallel["ep"] = {"preset": "qwen3-30b-a3b", "layers": 2}, pick([2, 8])
        training["dispatcher"] = pick(["all-to-all", "deepep"])
    if pp == 1:
        training |= pick([{}, {}, {"framework": "transformers", "sharding": "deepspeed"}])
    return {
        "name": pick(["job", 'a "quoted"\nname $(echo x)', "日本語"]),
        "model": model,
        "cluster": {"preset": pick(["dgx-a100", "dgx-h100"]), "gpus": 8},
        "batch": {"global": 8 * micro * pick([1, 2]), "micro": micro, "seq_len": 512},
        "parallel": parallel,
        "training": training,
    }
