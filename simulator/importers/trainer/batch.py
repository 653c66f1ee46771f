"""A job's method, and the sequences of its step as each trainer counts them."""

from simulator.importers.deepspeed.json_text import Config
from simulator.importers.draft import Draft, Put, missing
from simulator.importers.trainer.arguments import Arguments
from simulator.importers.trainer.layout import replicas

# The tools' names for methods. Those that are None are plain training.
_METHODS = {
    **dict.fromkeys(("", "sft", "pt")),
    **dict.fromkeys(("dpo", "ipo", "orpo", "simpo", "cpo"), "dpo"),
    **dict.fromkeys(("grpo", "gdpo", "rloo"), "grpo"),
    **dict.fromkeys(("distillation", "gkd"), "distillation"),
    "ppo": "ppo",
}
_WITHOUT_REFERENCE = {"orpo", "simpo", "cpo"}
_IN_SCRIPT = "the trainer's config or script gives it"


def method_of(draft: Draft, args: Arguments) -> str | None:
    """The method of post-training, if the job has one."""
    if args.word("method") not in _METHODS:
        cause = f"the job's method is {args.text('method')}, which is not simulated"
        raise args.refusal("method", cause, "SFT, DPO, distillation, GRPO and PPO are")
    if args.given("trains") and not args.on("trains"):
        raise args.refusal("trains", "is false, so the job trains nothing", "set it to true")
    return draft.setting("post_training.method") or _METHODS[args.word("method")]


def put_batch(draft: Draft, put: Put, args: Arguments, engine: Config | None) -> None:
    """Set the batch, and the keys of post-training that count or measure sequences."""

    def agreed(count: int, key: str) -> int:
        """The Trainer refuses a DeepSpeed config whose figure is not its own."""
        stated = engine.whole(key) if engine and not engine.is_auto(key) else 0
        if stated and count and stated != count:
            missing(f"the trainer has {count}, and DeepSpeed's {key} is {stated}")
        return count or stated or missing(_IN_SCRIPT)

    def accumulation() -> int:
        steps = args.count("accumulation")
        if args.given("replica_batch") and not args.given("accumulation"):
            steps = max(1, args.count("replica_batch") // args.count("micro"))
        return agreed(steps, "gradient_accumulation_steps")

    def microbatches(count: int) -> int:
        """The sequences of so many microbatches on every replica."""
        return int(count * draft.get("batch.micro") * replicas(draft))

    def update() -> int:
        return agreed(microbatches(accumulation()), "train_batch_size")

    def generated() -> int:
        size, steps = args.count("generation_batch"), args.count("generation_steps")
        return size or microbatches(steps) or update() * args.count("rollouts", 1)

    def total() -> int:
        if generated() < update():
            draft.not_modelled.append(f"an optimizer step generates {generated()} at a time")
        return max(generated(), update())

    def update_batch() -> int | None:
        size = update() // args.count("updates", 1)
        return size if size < draft.get("batch.global") else None

    put("batch.micro", lambda: agreed(args.count("micro"), "train_micro_batch_size_per_gpu"))
    method = draft.get("post_training.method")
    is_rl = method in ("grpo", "ppo")
    put("batch.global", total if is_rl else update)
    draft.comments["batch.global"] = "batch.micro × accumulation steps × replicas"
    if is_rl:
        draft.comments["batch.global"] = "the responses that are generated at once"
        put("post_training.update_batch", update_batch)
    if is_rl or (method == "distillation" and draft.get("post_training.generation.engine")):
        _put_responses(draft, put, args)
    else:
        _put_documents(draft, put, args)
    if method == "dpo":
        put("post_training.reference", lambda: False if _has_no_reference(args) else None)
    elif method == "grpo":
        put("post_training.reference", lambda: args.number("kl") > 0)
        put("post_training.samples_per_prompt", lambda: args.count("samples") or None)
    elif method == "ppo":
        draft.not_modelled.append("the reward model's weights and forward pass")
    if is_rl and args.count("epochs") > 1:
        draft.not_modelled.append(f"{args.quote('epochs')}; each response is trained on once")


def _has_no_reference(args: Arguments) -> bool:
    names = {args.word("method"), args.word("preference_loss")}
    return args.on("precomputed") or bool(names & _WITHOUT_REFERENCE)


def _put_documents(draft: Draft, put: Put, args: Arguments) -> None:
    def seq_len() -> int:
        stated = args.files[0].tool.names.get("seq_len", "").split()
        if not args.given("seq_len") and any(key in args.files[0].values for key in stated):
            missing("the config sets no limit, so the data's longest sequence")
        return args.count("seq_len") or missing(_IN_SCRIPT)

    put("batch.seq_len", seq_len)
    is_packed = args.on("packing") or (args.word("method") == "pt" and not args.given("packing"))
    if draft.setting("batch.documents"):
        put("batch.packing", lambda: "packed" if is_packed else "padded")
    elif args.has_trainer:
        how = "packed from shorter documents, attention is quicker"
        how = how if is_packed else "shorter, a step is quicker"
        draft.assumed.append(
            f"every sequence is one document of batch.seq_len. If they are {how}:"
            " import again with --set batch.documents.median=TOKENS"
        )


def _put_responses(draft: Draft, put: Put, args: Arguments) -> None:
    def response_len() -> int:
        return args.count("response_len") or missing("the longest response is not stated")

    def prompt_len() -> int:
        if not args.count("prompt_len") and (longest := draft.setting("batch.seq_len")):
            return int(longest - response_len())
        return args.count("prompt_len") or missing("the tokens of a prompt, which the data settles")

    args.asked += ["seq_len", "response_len"]
    put("post_training.prompt_len", prompt_len)
    put("batch.seq_len", lambda: draft.get("post_training.prompt_len") + response_len())
    if not draft.setting("batch.seq_len"):
        draft.comments["batch.seq_len"] = "the prompt and the longest response"
    if not draft.setting("post_training.responses"):
        draft.assumed.append(
            "every response is as long as it may be. For your own, set post_training.responses.mean"
        )
