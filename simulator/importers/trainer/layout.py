"""The GPUs of a fine-tuning job, and how DDP, FSDP or DeepSpeed spreads it over them."""

from typing import Any

from simulator.importers.deepspeed.config import put_degrees
from simulator.importers.deepspeed.json_text import Config
from simulator.importers.draft import Draft, Put, missing
from simulator.importers.trainer.arguments import Arguments, is_on
from simulator.importers.trainer.files import named_deepspeed
from simulator.importers.trainer.tables import matching
from simulator.scenario.schema import fields

_LAUNCHERS = ("no", "false", "multi_gpu", "fsdp", "deepspeed")  # YAML may read NO as false
# FSDP's strategies as ZeRO stages, in the order in which accelerate numbers them from 1.
_STAGES = {
    "full_shard": 3,
    "shard_grad_op": 2,
    "no_shard": 0,
    "hybrid_shard": 3,
    "hybrid_shard_zero2": 2,
}
_OTHER_SPELLINGS = {"true": "full_shard", "false": "shard_grad_op"} | {
    str(number): name for number, name in enumerate(_STAGES, 1)
}


def deepspeed_of(draft: Draft, args: Arguments, given: Config | None) -> Config | None:
    """The job's DeepSpeed config: the one given, or named, or the one that accelerate makes.

    If the file that is named cannot be found, the config is empty and the stage is a gap.
    """
    if args.word("launcher") not in ("", *_LAUNCHERS):
        fix = "only MULTI_GPU, FSDP, DEEPSPEED and NO are read"
        raise args.refusal("launcher", f"{args.text('launcher')} is not simulated", fix)
    name = args.text("deepspeed")
    if config := given or named_deepspeed(args):
        return config
    if name:
        why = f"{name} was not found: give it as another FILE"
        draft.not_modelled.append(f"{name}, which was not found and may set offload and buckets")
        draft.put("parallel.zero", lambda: missing(why))
        return Config(name, {})
    if args.word("launcher") != "deepspeed":
        return None
    values = {
        "zero_optimization.stage": args.raw("zero_stage"),
        "zero_optimization.offload_optimizer.device": args.raw("zero_optimizer"),
        "zero_optimization.offload_param.device": args.raw("zero_parameters"),
        "gradient_accumulation_steps": args.raw("zero_accumulation"),
    }
    return Config(args.files[-1].source, {k: v for k, v in values.items() if v is not None})


def uses_fsdp(args: Arguments) -> bool:
    """axolotl has no switch, and takes a section of settings for one."""
    first = args.files[0]
    has_section = "fsdp_version" in first.tool.defaults and args.has_trainer
    is_implied = has_section and bool(matching(first.values, "fsdp_config.*"))
    return is_on(args.raw("fsdp")) or args.word("launcher") == "fsdp" or is_implied


def put_layout(draft: Draft, put: Put, args: Arguments, engine: Config | None) -> None:
    """Set the number of GPUs, the degrees, and the sharding unless DeepSpeed's config gives it."""

    def degree(*names: str) -> int | None:
        most = max(args.count(name, 1) for name in names)
        return most if most > 1 else None

    def cp_style() -> str | None:
        if args.count("ulysses") > 1:
            return "ulysses"
        style = {"allgather": "all-gather", "alltoall": "ring"}.get(args.word("cp_style"))
        return style if args.count("cp") > 1 and not engine else None

    def gpus() -> int:
        trainers = args.count("gpus") if args.raw("gpus") != -1 else 0
        if args.word("launcher") in ("no", "false"):
            trainers = 1
        if not trainers and args.given("shards"):
            trainers = args.count("shards") * args.count("copies", 1) * _replica_gpus(draft)
        trainers = trainers or missing("the launcher's number of GPUs, or accelerate's config")
        return int(trainers + draft.get("post_training.generation.gpus", 0))

    put("parallel.tp", lambda: degree("tp"))
    put("parallel.cp", lambda: degree("cp", "ulysses"))
    put("parallel.ep", lambda: degree("ep"))
    put("parallel.cp_style", cp_style)
    if engine:
        put_degrees(draft, engine)
    put("cluster.gpus", gpus)
    args.asked += ["nodes", "fsdp_version", "shards", "copies"]
    if engine and uses_fsdp(args):
        name = "fsdp" if args.given("fsdp") else "deepspeed"
        raise args.refusal(name, "the job asks for both FSDP and DeepSpeed", "keep one of them")
    if uses_fsdp(args):
        _put_fsdp(draft, put, args)
    elif not engine:
        draft.put("parallel.zero", lambda: 0, "DDP, as neither FSDP nor DeepSpeed is asked for")
        put("parallel.bucket_size", lambda: args.count("bucket_mib") * 2**20 or None)
        if not args.given("launcher"):
            draft.assumed.append("DDP. If accelerate's config shards the job, give that file too")


def _replica_gpus(draft: Draft) -> int:
    return int(draft.get("parallel.tp", 1) * draft.get("parallel.cp", 1))


def replicas(draft: Draft) -> int:
    """How many GPUs, or groups of them, each take their own microbatches."""
    trainers = draft.get("cluster.gpus") or missing("the number of GPUs")
    trainers -= draft.get("post_training.generation.gpus", 0)
    return max(1, int(trainers) // _replica_gpus(draft))


def _strategy(value: Any) -> str:
    return fields.choose(value, _STAGES, _OTHER_SPELLINGS)


def _put_fsdp(draft: Draft, put: Put, args: Arguments) -> None:
    def strategy() -> str:
        """The Trainer's `fsdp` may name it. FSDP2 has only `reshard_after_forward`."""
        named = [word for word in map(str.lower, args.words("fsdp")) if word in _STAGES]
        older = args.read("fsdp_strategy", _strategy, "")
        newer = args.read("fsdp_reshard", _strategy, "")
        stated = [older, newer] if version == 1 else [newer]
        return next((each for each in (*named, *stated) if each), "full_shard")

    def among(groups: int) -> int:
        return max(1, replicas(draft) * int(draft.get("parallel.cp", 1)) // groups)

    def shard_group() -> int | None:
        if args.count("copies") > 1:
            return among(args.count("copies"))
        if not strategy().startswith("hybrid"):
            return None
        if not args.given("launcher"):
            missing("hybrid sharding is within a node: give the GPUs of one")
        return among(args.count("nodes")) if args.count("nodes") > 1 else None

    version = args.count("fsdp_version", 2)
    if not args.given("fsdp_version") and is_on(args.raw("fsdp")):
        version = 2  # the Trainer's own default, which then overrules accelerate's
    put("parallel.zero", lambda: _STAGES[strategy()])
    put("parallel.shard_group", shard_group)
    if version == 1:
        draft.assumed.append("FSDP1 is simulated as FSDP2")
