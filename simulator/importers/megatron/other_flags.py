"""Classifies the flags from which no scenario key came. An unknown one is never called harmless."""

import re
from contextlib import suppress

from simulator.importers.draft import Draft
from simulator.importers.flags import Flags
from simulator.importers.megatron.dialects import Dialect
from simulator.importers.shell.unknowns import MARK, Unresolved, readable, reasons
from simulator.scenario.schema.fields import GAP

_HARMLESS = re.compile(
    r"""(no-)?(
    (min-|decoupled-)*lr(-.*)? | (start-|end-)?weight-decay.* | adam-.* | clip-grad | seed
    | (override|use-checkpoint)-opt.* | .*init-method.* | .*loss-scale.* | hysteresis | sgd-momentum
    | train-(iters|samples|tokens|data.*) | (eval|exit)-.*
    | (async-)?(save|load)(-.*)? | finetune | (use-|auto-detect-)?(dist-)?ckpt.*
    | pretrained-checkpoint | log-.* | .*(tensorboard|wandb|one-logger).* | timing-log-.*
    | (valid-|test-|mock-)?data(-path|-cache-path|-impl|loader-type|-args-path)? | split
    | num-workers | num-dataset-builder-threads | mmap-bin-files | eod-mask-loss | .*tokenizer.*
    | tiktoken-.* | (vocab|merge)-file | create-attention-mask-in-dataloader
    | (norm|layernorm)-epsilon | apply-layernorm-1p | rotary-(base|percent|scaling-factor|seq.*)
    | (use-)?rope-scaling(-factor)? | mscale.* | max-position-embeddings | .*-coeff
    | mtp-loss-scaling-factor | calculate-per-token-loss | (apply-)?query-key-layer-scaling
    | profile(-step-start|-step-end|-ranks)? | use-pytorch-profiler
    | moe-router-(load-balancing-type|score-function|pre-softmax|topk-scaling-factor)
    | moe-router-(enable-expert-bias|bias-update-rate)
    | distributed-(backend|timeout-.*) | check-for-nan-in-loss-and-grad
    | master-(addr|port) | node-rank | rdzv-.* | max-restarts
    | standalone | tee | redirects | role | use-env | hostfile | local-rank | use-mcore-models
    | container-.* | mpi | output | error | job-name | label | wait | kill-on-bad-exit
    | allow-run-as-root | bind-to | map-by
    | fp8-(amax-.*|margin|interval) | cuda-graph-warmup-steps | moe-token-drop-policy
    | muon-(momentum|(use-|no-)?nesterov|scale-mode|extra-scale-factor)
    )""",
    re.VERBOSE,
)
# These have harmless names, and add kernels or barriers to a step.
_ADDS_WORK = re.compile(
    r"--(log-(params-norm|num-zeros-in-grad|max-attention-logit)\b|timing-log-level [12]"
    r"|(dsa-indexer-loss-coeff|mtp-kd-loss-scale) (?!0(\.0*)?$))"
)
# The simulated kernels are fused and grouped already, so these change nothing.
_AS_MODELLED = re.compile(
    r"use-flash-attn|moe-(grouped-gemm|permute-fusion|router-fusion)|cross-entropy-loss-fusion"
)
# These are read wherever they apply. Left over, they do nothing in Megatron either.
_IDLE = re.compile(
    r"num-query-groups|recompute-(method|num-layers)|sequence-parallel|cp-comm-type|fp16"
    r"|tp-comm-overlap|no-overlap-p2p-communication|expert-(model|tensor)-parallel-size"
    r"|moe-(token-dispatcher-type|router-topk)|make-vocab-size-divisible-by|vocab-size"
    r"|use-distributed-optimizer|data-parallel-sharding-strategy|disable-bias-linear"
    r"|position-embedding-type|no-position-embedding|num-layers-per-virtual-pipeline-stage"
    r"|fp[48]-recipe|cuda-graph-scope|moe-(enable-deepep|flex-dispatcher-backend)"
    r"|overlap-param-gather|cuda-graph-modules|te-rng-tracker|lora-(rank|dropout)|target-modules"
    r"|num-layers-at-(start|end)-in-bf16|overlap-moe-expert-parallel-comm"
)
_OF_UNFUSED_ATTENTION = re.compile(r"attention-softmax-in-fp32|no-masked-softmax-fusion")
_USUAL_SPEC = re.compile(r" megatron\.core\.\S+ (hybrid|mamba)_stack_spec$")
# We do not know which harmless flags take a value, so a variable after one is judged by its name.
_HOLDS_FLAGS = re.compile(r"\$@|ARGS|OPTS|OPTIONS|FLAGS|EXTRA", re.I)


def dropout_rates(flags: Flags) -> list[float]:
    """Return the hidden and the attention dropout rate, with Megatron-LM's defaults."""
    return [flags.number(f"{where}-dropout", 0.1) for where in ("hidden", "attention")]


def classify_unused_flags(
    draft: Draft, flags: Flags, dialect: Dialect, written: dict[str, str]
) -> None:
    """Note each flag that set no key as ignored, unresolved or not modelled.

    `written` says how the launch wrote each translated flag, and is empty for a default.
    """
    _approximations(draft, flags)
    used = set(flags.asked)
    harmless = [_HARMLESS, _IDLE, re.compile(dialect.harmless)]
    if draft.values.get("training.attention") not in ("unfused", GAP):
        harmless.append(_OF_UNFUSED_ATTENTION)

    def is_harmless(name: str) -> bool:
        return any(re.fullmatch(each, name[:100]) for each in harmless)

    for name in sorted(written.keys() - flags.given.keys() - used):  # which were set to false
        (draft.ignored if is_harmless(name) else draft.not_modelled).append(f"--{written[name]}")
    for name, words in flags.given.items():
        shown = readable(" ".join([f"--{written.get(name, name)}", *words[:4]]))[:200]
        if (
            name in used
            or written.get(name) == ""
            or (name == "spec" and _USUAL_SPEC.search(shown))
        ):
            continue
        if is_harmless(name) and not _ADDS_WORK.match(shown):
            unknowns = reasons("".join(words))[:3]
            draft.ignored.append(" ".join([f"--{name}", *(f"({why})" for why in unknowns)]))
            draft.note_unknown_flags(filter(_HOLDS_FLAGS.search, unknowns))
        elif _AS_MODELLED.fullmatch(name):
            draft.assumed.append(f"--{name} is what the simulator does anyway")
        else:
            draft.not_modelled.append(shown)
    # After a switch, an unknown word is no value of it, and may hold flags.
    for name in sorted(flags.switches - flags.joined):
        draft.note_unknown_flags(r for w in flags.given[name] if MARK in w for r in reasons(w))


def _approximations(draft: Draft, flags: Flags) -> None:
    """Note where a scenario key matches the flags only roughly."""
    notes, given = draft.not_modelled, flags.given
    with suppress(Unresolved):
        if any(rates := dropout_rates(flags)) and not all(rates):
            notes.append("only one of --hidden-dropout and --attention-dropout: simulated as both")
    if "model.experts" in draft.values and draft.values["training.framework"] == "megatron":
        for name in ("moe-permute-fusion", "moe-router-fusion"):
            if not given.keys() & {name, f"no-{name}"}:
                notes.append(f"no --{name}: simulated with it")
    if given.get("moe-router-load-balancing-type") == ["sinkhorn"]:
        notes.append("the iterations of --moe-router-load-balancing-type sinkhorn")
    if "model.dsa.heads" in draft.values:
        flags.asked.append("no-rope-fusion")  # which sparse attention needs
    if "training.lora.rank" in draft.values:
        flags.asked.append("lora-dropout")
        if given.get("lora-dropout") not in (["0"], ["0.0"]):
            notes.append("dropout on the adapters' inputs")
    if "num-query-groups" in given and "group-query-attention" not in given:
        draft.assumed.append("--num-query-groups does nothing without --group-query-attention")
