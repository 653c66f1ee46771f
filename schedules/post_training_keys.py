"""The keys of a scenario's `post_training` section."""

from collections.abc import Callable
from dataclasses import dataclass

from schedules.documents import Documents
from schedules.keys import Condition, key
from schedules.models.model import Model
from schedules.training import activation_dtype_of

METHODS = ("dpo", "distillation", "grpo", "ppo")
RL_METHODS = ("grpo", "ppo")
_PROMPT_LEN = 512  # verl's default for the longest prompt


def _where(holds: Callable[["PostTraining"], object], otherwise: str, fix: str = "") -> Condition:
    return Condition(lambda job: job.post_training and holds(job.post_training), otherwise, fix)


GENERATES = _where(lambda post: post.generation, "where nothing is generated")
DISTILS = _where(lambda post: post.method == "distillation", "unless the method is distillation")
_JUDGED = _where(lambda post: post.method != "distillation", "under distillation")
_HAS_PROMPTS = _where(
    lambda post: post.generation or post.responses or post.response_mean,
    "without generation or responses",
)
_OWN_GPUS = _where(
    lambda post: post.generator_gpus, "on shared GPUs", "give post_training.generation.gpus"
)
_SHARED_GPUS = _where(lambda post: not post.generator_gpus, "in a separate pool")
_VLLM = _where(lambda post: post.generation and post.generation.engine == "vllm", "without vllm")


@dataclass(frozen=True, kw_only=True)
class Generation:
    """The inference engine that writes the responses."""

    engine: str = key("vllm", "what generates", choices=("vllm", "transformers"))
    gpus: int = key(0, "its own GPUs, out of the job's; 0 shares the trainer's", least=0)
    tp: int = key(1, "its tensor parallelism")
    ep: int = key(1, "its expert parallelism")
    precision: str = key(
        lambda known: activation_dtype_of(known.trained_in),
        "its weights' type (that of the trainer's activations)",
        choices=("bf16", "fp16", "fp8", "fp32"),
        aliases={"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"},
    )
    memory_fraction: float | None = key(
        None,
        "its share of a GPU, for weights and cache (0.9, less what the trainer keeps; trl 0.3)",
        least=0.01,
        most=1,
        applies=(_VLLM,),
    )
    sleeps: bool | None = key(
        None,
        "it frees its memory while the trainer works (true; trl false)",
        applies=(_VLLM, _SHARED_GPUS),
    )


@dataclass(frozen=True, kw_only=True)
class PostTraining:
    """A default that is a function also sees the batch's `sequences` and `seq_len`."""

    method: str = key(
        None,
        "the kind of post-training; DPO's batch counts pairs",
        choices=METHODS,
        aliases={"gkd": "distillation"},
    )
    prompt_len: int = key(
        lambda known: min(_PROMPT_LEN, max(1, known.seq_len // 2)),
        "tokens (512, or half of a shorter seq_len)",
        applies=(_HAS_PROMPTS,),
    )
    samples_per_prompt: int = key(1, "responses that share a prompt", applies=(GENERATES,))
    oversampling: int = key(
        1, "batches generated for each that is trained on, as in DAPO", applies=(GENERATES,)
    )
    update_batch: int = key(
        lambda known: known.sequences,
        "sequences an optimizer step (batch.global)",
        applies=(GENERATES,),
    )
    reference: bool = key(
        lambda known: known.method in ("dpo", "ppo"),
        "a frozen copy of the model scores each sequence (true for dpo and ppo)",
        applies=(_JUDGED,),
    )
    generation: Generation | None = key(
        None, "the generator; with it, distillation is on-policy", applies=(GENERATES,)
    )
    staleness: int = key(
        0, "steps by which generation may run ahead", least=0, applies=(GENERATES, _OWN_GPUS)
    )
    teacher: Model | None = None
    # With neither of these, every response fills its sequence. Both leave out the prompt.
    responses: Documents | None = None
    response_mean: float | None = None

    @property
    def generator_gpus(self) -> int:
        """The GPUs that only generate. Their ranks follow the trainer's."""
        return self.generation.gpus if self.generation else 0

    @property
    def sequences_per_example(self) -> int:
        """The sequences in each unit that the batch's keys count: a pair under DPO."""
        return 2 if self.method == "dpo" else 1
