"""Seeded random jobs for Megatron, shared by the export's tests and their recorder."""

from random import Random

from simulator.errors import ScenarioError
from simulator.scenario.huggingface.presets import presets
from simulator.scenario.resolve.setup import prepare

_SHAPE = {"layers": 8, "hidden": 512, "heads": 8, "vocab": 5001}
_LLAMA = _SHAPE | {"gated_mlp": True, "kv_heads": 4, "ffn_hidden": 1536}
_MOE = _LLAMA | {"experts": 8, "top_k": 2, "expert_ffn_hidden": 256}
_MLA = {"q_rank": 128, "kv_rank": 64, "nope_dim": 64, "rope_dim": 32, "v_dim": 64}
_MODELS = [
    _SHAPE | {"learned_positions": 1024, "tied_embeddings": True},
    _LLAMA | {"qkv_bias": True},
    _LLAMA | {"layers": 11, "sliding_window": 128, "full_attention_layers": [1, 3, 5, 7]},
    _MOE | {"top_k": 1, "dense_layers": [0, 2, 4, 6], "qk_norm": True},
    _MOE | {"shared_experts": 1, "shared_expert_ffn_hidden": 384},
    _MOE
    | {"layers": 9, "kv_heads": 8, "mla": _MLA, "mtp_layers": 1, "dense_layers": 1}
    | {"shared_experts": 2, "routing": {"groups": 4, "max_groups": 2}},
    _MOE | {"layer_types": ["mamba", "experts", "attention", "mlp"], "mamba": {"heads": 16}},
    _MOE
    | {"layer_types": ["deltanet+experts", "attention+experts"], "attention_gate": True}
    | {"deltanet": {"key_heads": 4, "value_heads": 8}},
]
_PIPELINES = [
    {},
    {},
    {"pp": 2},
    {"pp": 4, "layer_split": "ends-lighter"},
    {"pp": 2, "virtual_stages": 2},
    {"pp": 4, "virtual_stages": 2, "layer_split": "balanced", "microbatch_group": 8},
    {"pp": 2, "order": "tp-cp-pp-dp"},
]
_SHARDING = [
    {"zero": 0},
    {"zero": 1},
    {"zero": 1, "bucket_size": "8MB"},
    {"zero": 1, "shard_group": 2},
]
_SHARDING += [{"zero": 2}, {"zero": 3}]
_PRECISIONS = [{}, {}, {"precision": "fp16"}, {"precision": "fp8", "bf16_layers": 1}]
_PRECISIONS += [{"precision": "fp8", "fp8_scaling": "block", "fp8_gather": True}]
_PRECISIONS += [{"precision": "mxfp8"}, {"precision": "nvfp4"}, {"grad_dtype": "bf16"}]
_STATE = [{}, {}, {}, {"moment_dtype": "bf16"}, {"optimizer": "muon"}, {"offload": ["optimizer"]}]
_STATE += [{"optimizer": "sgd"}]
_MEMORY = [
    {},
    {"recompute": "selective"},
    {"recompute": "selective", "recompute_modules": ["norm", "mlp"]},
    {"recompute": "selective", "recompute_modules": ["activation", "moe", "shared_experts"]},
    {"recompute": "full", "recompute_every": 2},
    {"recompute": "full", "recompute_layers": 1},
    {"offload": ["activations"], "offload_layers": 3},
]
_KERNELS = [{}, {"dropout": True}, {"loss": "fused"}, {"attention": "unfused"}]
_KERNELS += [{"attention": "flash2"}, {"cuda_graphs": ["attention"]}, {"cuda_graphs": ["step"]}]
_KERNELS += [{"cuda_graphs": ["attention", "router"]}, {"fusions": ["experts"]}]


_BEYOND = [{"parallel.schedule": name} for name in ("gpipe", "zb-h1", "zb-v", "dualpipe-v")]
_BEYOND += [{"training.optimizer": "adam8bit"}, {"training.recompute": "per-op"}, {}, {}, {}, {}]
_BEYOND += [{"parallel.sequence_parallel": False}, {"training.master_dtype": "none"}]
_BEYOND += [{"model.mlp_bias": True}, {"model.mtp_layers": 2}, {"training.precision": "fp32"}]


def _scenario(random, model):
    pick = random.choice
    parallel = {"tp": pick([1, 2]), **pick(_PIPELINES), **pick(_SHARDING)}
    if random.random() < 0.25:
        parallel |= {"cp": 2, "cp_style": pick(["ring", "all-gather", "ulysses"])}
    training = pick(_PRECISIONS) | pick(_STATE) | pick(_MEMORY) | pick(_KERNELS)
    interleaves = "virtual_stages" in parallel
    overlap = {"dp": parallel.get("zero", 0) > 1 or random.random() < 0.8}
    overlap |= {"tp": parallel["tp"] > 1 and random.random() < 0.5}
    overlap |= {"pp": interleaves and random.random() < 0.7} if "pp" in parallel else {}
    if parallel.get("zero") == 1 and overlap["dp"]:
        overlap["weights"] = random.random() < 0.7
    if "experts" in model:
        parallel |= {"ep": pick([2, 4]), "expert_tp": pick([1, parallel["tp"]])}
        training |= {"dispatcher": pick(["all-to-all", "all-gather", "deepep", "hybridep"])}
        training |= pick([{}, {}, {"capacity_factor": 1.25}])
        overlap["ep"] = random.random() < 0.3
    on_blackwell = training.get("precision") in ("mxfp8", "nvfp4")
    on_blackwell |= "experts" in training.get("fusions", ())
    return {
        "model": model,
        "cluster": {"preset": "dgx-b200" if on_blackwell else "dgx-h100", "gpus": 16},
        "batch": {"global": 32, "seq_len": 512},
        "parallel": parallel,
        "training": training | {"overlap": overlap},
    }


def random_jobs(count, runnable=True):
    """Setups with no warnings, or else ones that Megatron cannot run, of each model in turn."""
    for seed in range(count):
        random = Random(seed)
        while True:
            try:
                scenario = _scenario(random, _MODELS[seed % len(_MODELS)])
                setup = prepare(scenario, {} if runnable else random.choice(_BEYOND))
            except ScenarioError:
                continue
            is_refused = any("megatron cannot" in each.cause for each in setup.warnings)
            if not setup.warnings if runnable else is_refused:
                yield setup
                break


def preset_jobs():
    """Each model preset, in an interleaved pipeline of two ranks."""
    for name in presets():
        yield prepare(
            {
                "name": name,
                "model": name,
                "cluster": {"preset": "dgx-h100", "gpus": 4},
                "batch": {"global": 4, "seq_len": 1024},
                "parallel": {"pp": 2, "virtual_stages": 2, "zero": 1},
            }
        )
