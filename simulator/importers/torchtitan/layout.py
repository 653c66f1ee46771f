"""torchtitan's batch, degrees of parallelism and pipeline as scenario keys."""

import csv
import math
from collections.abc import Callable
from typing import Any

from schedules.pipelines.pytorch_csv import is_communication
from schedules.pipelines.splits import even
from simulator.errors import ScenarioError
from simulator.importers.draft import Draft, Put, missing
from simulator.importers.torchtitan.forms import named_file
from simulator.importers.torchtitan.settings import Settings
from simulator.scenario.read.source import Source, load
from simulator.scenario.resolve.model import resolve_model
from simulator.scenario.schema import sections as schema
from simulator.scenario.schema.fields import validated

SCHEDULES = {
    "1F1B": "1f1b",
    "GPipe": "gpipe",
    "Interleaved1F1B": "interleaved",
    "LoopedBFS": "looped-bfs",
    "InterleavedZeroBubble": "zb-h1",
    "ZBVZeroBubble": "zb-v",
    "DualPipeV": "dualpipe-v",
}
_P = "parallelism."
_PIPE = "parallelism.pipeline_parallel_"
_TOKENS = "training.num_tokens_per_microbatch_per_dp_rank"


def model_keys(draft: Draft) -> dict[str, Any]:
    """The keys of the model that a draft has so far."""
    if "model.preset" in draft.gaps:
        missing("follows from the model")
    own = {k: v for k, v in draft.values.items() if k.startswith("model.")}
    try:
        scenario = validated(schema.Scenario, load(own, draft.overrides).data)
        return resolve_model(scenario.model, Source(), []).keys
    except ScenarioError:
        return dict(missing("follows from the model"))


def put_degrees(put: Put, settings: Settings) -> None:
    """Set tp, cp and pp, and the experts' degrees where they are over 1."""

    def degree(name: str, shown_from: int) -> Callable[[], int | None]:
        key = f"{_P}{name}_parallel_degree"
        return lambda: size if (size := settings.whole(key, 1)) >= shown_from else None

    for axis, name in (("tp", "tensor"), ("cp", "context"), ("pp", "pipeline")):
        put(f"parallel.{axis}", degree(name, 1))
    put("parallel.ep", degree("expert", 2))


def put_batch(put: Put, draft: Draft, settings: Settings) -> None:
    """Set the batch, which is in sequences up to mid-2026 and in tokens since."""
    in_tokens = settings.era == "current" or any("num_tokens_per" in k for k in settings.values)

    def sequences(key: str, tokens: int) -> int:
        count, rest = divmod(tokens, draft.get("batch.seq_len"))
        return int(missing(f"{key} is no whole number of sequences") if rest else count)

    def micro() -> int:
        if in_tokens:
            return sequences(_TOKENS, settings.whole(_TOKENS, 16384))
        local = settings.whole("training.local_batch_size", 8)
        return (
            settings.whole(f"{_PIPE}microbatch_size", 1) if draft.get("parallel.pp") > 1 else local
        )

    def whole_batch() -> int:
        key = "training.num_tokens_per_train_step" if in_tokens else "training.global_batch_size"
        if (given := settings.whole(key, -1, least=-1)) > 0:
            return sequences(key, given) if in_tokens else given
        return one_pass()

    def one_pass() -> int:
        """The sequences of all replicas in one round of gradient accumulation."""
        tp, cp, pp = (draft.get(f"parallel.{axis}") for axis in ("tp", "cp", "pp"))
        if in_tokens:
            count = settings.whole(f"{_P}num_pp_microbatches", 1) if pp > 1 else 1
            local = count * draft.get("batch.micro")
        else:
            local = settings.whole("training.local_batch_size", 8)
            local = local if pp > 1 else draft.get("batch.micro")
        return int(local * max(1, draft.get("cluster.gpus") // (tp * cp * pp)))

    length = "training.max_context_length" if in_tokens else "training.seq_len"
    put("batch.seq_len", lambda: settings.whole(length, 2048))
    put("batch.micro", micro)
    put("batch.global", whole_batch)
    is_known = not any(key.startswith(("batch.", "cluster.", "parallel.")) for key in draft.gaps)
    if is_known and draft.get("parallel.pp") > 1 and not settings.unread:
        put("batch.global", lambda: _note_rounds(draft, one_pass()))


def _note_rounds(draft: Draft, one_pass: int) -> None:
    if (rounds := draft.get("batch.global") / one_pass) > 1:
        note = f"the pipeline drains {rounds:g} times a step: it is simulated as draining once"
        draft.not_modelled.append(note)


def put_layout(put: Put, draft: Draft, settings: Settings) -> None:
    """Set the sharding, and the options of each axis that is in use."""
    _put_sharding(put, draft, settings)
    if draft.may_exceed_one("tp"):
        has_it = f"{_P}enable_sequence_parallel"
        put("parallel.sequence_parallel", lambda: None if settings.on(has_it, True) else False)
    put("parallel.expert_tp", lambda: _expert_tp(draft, settings))
    if draft.may_exceed_one("cp"):
        put("parallel.cp_style", lambda: _cp_style(draft, settings))
    if draft.may_exceed_one("pp"):
        put("parallel.schedule", lambda: _schedule(settings))
        put("parallel.virtual_stages", lambda: _chunks(draft, settings))
        put("parallel.layer_split", lambda: _layer_split(draft, settings))


def _put_sharding(put: Put, draft: Draft, settings: Settings) -> None:
    replicate, shard = (f"{_P}data_parallel_{name}_degree" for name in ("replicate", "shard"))

    def shards() -> int:
        """The ranks that share one copy of the weights."""
        if (given := settings.whole(shard, -1, least=-1)) > 0:
            return int(given * draft.get("parallel.cp"))
        others = settings.whole(replicate, 1) * draft.get("parallel.tp") * draft.get("parallel.pp")
        return int(max(1, draft.get("cluster.gpus") // others))

    def zero() -> int:
        policies = {"default": 3, "always": 3, "never": 2}
        key = f"{_P}fsdp_reshard_after_forward"
        stage = settings.choice(key, "default", policies)
        if settings.get(key) == "always":
            draft.not_modelled.append(f"{key}: always, which is simulated as default")
        is_known = settings.whole(shard, -1, least=-1) > 0 or "cluster.gpus" not in draft.gaps
        # Since 0.4, FSDP wraps the layers even where it shards nothing.
        is_whole = settings.era != "current" and is_known and shards() == 1
        return 0 if is_whole else int(stage)

    def shard_group() -> int | None:
        copies = settings.whole(replicate, 1)
        if settings.whole(shard, -1, least=-1) > 0 and "cluster.gpus" not in draft.gaps:
            size = copies * shards() * draft.get("parallel.tp") * draft.get("parallel.pp")
            if size != (gpus := draft.get("cluster.gpus")):
                note = f"the degrees multiply to {size}, not {gpus} GPUs, which torchtitan refuses"
                draft.not_modelled.append(note)
        return shards() if copies > 1 and draft.get("parallel.zero") else None

    put("parallel.zero", zero)
    put("parallel.shard_group", shard_group)


def _expert_tp(draft: Draft, settings: Settings) -> int | None:
    """Return the experts' tp. Before 0.4, tp splits them too wherever there is no ep."""
    size = settings.whole(f"{_P}expert_tensor_parallel_degree", 1)
    is_idle = not draft.may_exceed_one("tp") or "model.preset" in draft.gaps
    if settings.era == "current" or is_idle or not model_keys(draft).get("experts"):
        return None
    size = size if draft.get("parallel.ep", 1) > 1 else draft.get("parallel.tp")
    return size if size > 1 else None


def _cp_style(draft: Draft, settings: Settings) -> str:
    key, is_current = f"{_P}context_parallel_load_balancer", settings.era == "current"
    if is_current:
        settings.get(prefix := "transforms.ContextParallelTransform")
        kernels = [str(settings.get(each)) for each in settings.under(prefix)]
        if any(kernel.startswith("Ulysses") for kernel in kernels):
            return "ulysses"
        if not any(kernel.startswith("AllGather") for kernel in kernels):
            missing("the class of the attention kernel, which is not given")
    if not settings.under(key) and not settings.values.get(key, not is_current):
        draft.not_modelled.append(f"{key} is off: the ranks' shares of attention are taken as even")
    styles = {"allgather": "all-gather", "alltoall": "ring"}
    return str(settings.choice(f"{_P}context_parallel_rotate_method", "allgather", styles))


def _schedule(settings: Settings) -> Any:
    if not (path := settings.get(f"{_PIPE}schedule_csv")):
        return settings.choice(f"{_PIPE}schedule", "1F1B", SCHEDULES)
    text = named_file(str(path), settings.source, settings.files)
    try:
        rows = [row for row in csv.reader(text.splitlines()) if row]
    except csv.Error:
        return missing(f"{str(path)[-80:]} is not a CSV file")
    return [[cell for cell in row if cell.strip() and not is_communication(cell)] for row in rows]


def _listed_split(settings: Settings) -> list[int]:
    key = f"{_PIPE}module_fqns_per_model_part"
    parts = settings.get(key) or settings.get(key := f"{_P}module_fqns_per_model_part", [])
    if not isinstance(parts, list) or not all(isinstance(part, list) for part in parts):
        missing(f"{key} is not a list of lists")
    return [sum(str(name).startswith("layers.") for name in part) for part in parts]


def _end_weights(settings: Settings) -> list[int]:
    return [settings.whole(f"{_PIPE}{end}_stage_less_layers", 1, 0) for end in ("first", "last")]


def _stages(draft: Draft, settings: Settings) -> int:
    if listed := _listed_split(settings):
        return len(listed)
    if size := settings.whole(f"{_PIPE}layers_per_stage", 0, least=0):
        return math.ceil((int(model_keys(draft)["layers"]) + sum(_end_weights(settings))) / size)
    name = str(settings.get(f"{_PIPE}schedule", "1F1B")).lower()
    is_single = name in ("1f1b", "gpipe", "pipelineschedulesingle")
    return int(draft.get("parallel.pp")) * (1 if is_single else 2)


def _chunks(draft: Draft, settings: Settings) -> int | None:
    if draft.get("parallel.schedule") not in ("interleaved", "looped-bfs", "zb-h1"):
        return None
    return max(1, _stages(draft, settings) // int(draft.get("parallel.pp")))


def _layer_split(draft: Draft, settings: Settings) -> list[int] | None:
    """The embedding and the head count as layers, and the first stages take any that are over."""
    layers, stages = model_keys(draft)["layers"], _stages(draft, settings)
    if not (split := _listed_split(settings)):
        first, last = _end_weights(settings)
        size, extra = divmod(layers + first + last, stages)
        if size < max(first, last, 1) or stages > 2 * layers + 2:
            missing(f"torchtitan cannot divide {layers} layers into {stages} stages")
        split = [size + (stage < extra) for stage in range(stages)]
        split[0] -= first
        split[-1] -= last
    return None if split == even(layers, stages) and 0 not in split else split
