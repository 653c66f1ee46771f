"""What generates a job's responses, and on which GPUs."""

from simulator.importers.draft import Draft, Put, missing
from simulator.importers.trainer.arguments import Arguments
from simulator.scenario.schema import fields

_KEY = "post_training.generation"


def put_generator(draft: Draft, put: Put, args: Arguments) -> None:
    """Set the generator's keys, if the job's method has one."""
    method = draft.get("post_training.method")
    if method not in ("distillation", "grpo", "ppo"):
        return
    if method == "distillation" and args.raw("on_policy") is not None:
        if not (share := args.number("on_policy")):
            return
        if share < 1:
            draft.not_modelled.append(f"{args.quote('on_policy')}; every batch is generated")
    put(f"{_KEY}.engine", lambda: "vllm" if args.on("vllm") else "transformers")
    args.asked.append("vllm_sleeps")  # which only a colocated vLLM heeds
    if draft.get(f"{_KEY}.engine") != "vllm":
        args.asked += ["vllm_mode", "vllm_tp", "vllm_memory"]
        return

    def own_gpus() -> int:
        if "vllm_copies" not in args.files[0].tool.names or not args.given("vllm_tp"):
            missing("the GPUs of the vLLM server")
        return args.count("vllm_tp") * args.count("vllm_copies", 1)

    # axolotl's `vllm` section describes a server, and TRL's arguments only a colocated engine.
    describes_server = "vllm_copies" in args.files[0].tool.names
    modes = ("server", "colocate")
    mode = args.read("vllm_mode", lambda name: fields.choose(name, modes), "server")
    if mode == "server":
        put(f"{_KEY}.gpus", own_gpus)
    else:
        put(f"{_KEY}.sleeps", lambda: args.on("vllm_sleeps") or None)
    if mode == "colocate" or describes_server:
        put(f"{_KEY}.tp", lambda: args.count("vllm_tp") or None)
        put(f"{_KEY}.memory_fraction", lambda: args.number("vllm_memory") or None)
    elif not draft.setting(f"{_KEY}.tp"):
        draft.assumed.append(f"the vLLM server has tp 1. If not, set {_KEY}.tp")
