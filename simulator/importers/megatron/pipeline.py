"""The chunks and layer split that Megatron-LM's pipeline flags imply."""

import re

from schedules.layers.backbone import MAX_LAYERS
from simulator.importers.draft import Draft
from simulator.importers.flags import Flags
from simulator.importers.megatron.layers import hybrid_stages

_LAYOUT = "pipeline-model-parallel-layout"
_PER_CHUNK = "num-layers-per-virtual-pipeline-stage"
_ENDS = ("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers")


def chunks(draft: Draft, flags: Flags) -> int:
    """Return the number of model chunks (virtual pipeline stages) on one rank."""
    if layout := _layout(flags):
        return _share(flags, _LAYOUT, len(layout), "stages", draft.get("parallel.pp"))
    if len(stages := hybrid_stages(flags)) > 1:
        name = "hybrid-layer-pattern"
        return _share(flags, name, len(stages), "stages", draft.get("parallel.pp"))
    if per_chunk := flags.whole(_PER_CHUNK, 0):
        places = draft.get("model.layers") + sum(_accounted(flags))
        return _share(flags, _PER_CHUNK, places, "layers", draft.get("parallel.pp") * per_chunk)
    per_rank = flags.whole("num-virtual-stages-per-pipeline-rank", 0)
    return per_rank or flags.whole("virtual-pipeline-model-parallel-size", 1)


def layer_split(draft: Draft, flags: Flags) -> str | list[int] | None:
    """Return the `parallel.layer_split` that the flags imply, or None for the default."""
    if layout := _layout(flags):
        return [stage.count("t") for stage in layout]
    if len(stages := hybrid_stages(flags)) > 1:
        return list(map(len, stages))
    embedding, loss = _accounted(flags)
    if embedding and loss:
        return "ends-lighter"
    first, last = (flags.whole(name, -1, least=0) for name in _ENDS)
    if not (embedding or loss or first >= 0 or last >= 0):
        return None
    layers, pp = draft.get("model.layers"), draft.get("parallel.pp")
    each = draft.get("parallel.virtual_stages", 1)
    name = _ENDS[first < 0] if max(first, last) >= 0 else "pipeline-model-parallel-size"
    if pp * each > layers + 2:
        cause = f"{layers} layers cannot fill {pp * each} stages"
        raise flags.refusal(name, cause, "use fewer stages")
    ends = {rank: size for rank, size in ((0, first), (pp - 1, last)) if size >= 0}
    rest = layers + embedding + loss - sum(ends.values())
    middle = _share(flags, name, rest, "other layers", pp - len(ends)) if pp > len(ends) else 0
    ranks = [_share(flags, name, ends.get(rank, middle), "layers", each) for rank in range(pp)]
    split: list[int] = ranks * each
    split[0] -= embedding
    split[-1] -= loss
    return split


def mtp_stage(flags: Flags) -> int | None:
    """Return the stage on which a layout puts multi-token prediction, unless that is the last."""
    return next((number for number, stage in enumerate(_layout(flags)[:-1]) if "m" in stage), None)


def _accounted(flags: Flags) -> list[bool]:
    return [flags.on(f"account-for-{end}-in-pipeline-split") for end in ("embedding", "loss")]


def _share(flags: Flags, name: str, total: int, what: str, parts: int) -> int:
    if total % parts or total < 0:
        cause = f"{total} {what} do not divide into {parts} equal parts"
        raise flags.refusal(name, cause, "change it or the pipeline's size, as Megatron would ask")
    return total // parts


def _layout(flags: Flags) -> list[str]:
    """The letters of each stage of a layout such as `Et*3|(tt|)*29,m|L`."""
    text = re.sub(r"[,\\'\" ]", "", flags.text(_LAYOUT))
    room = 10 * MAX_LAYERS

    def repeated(found: re.Match[str]) -> str:
        nonlocal room
        room -= len(found[1]) * int(found[2])
        return found[1] * int(found[2]) if room > 0 else "?"

    for pattern in (r"\(([^()]++)\)\*([0-9]{1,9})", r"(.)\*([0-9]{1,9})"):
        text = re.sub(pattern, repeated, text)
    if not re.fullmatch(r"[EtmL|]*", text) or text.count("|") > MAX_LAYERS:
        fix = f"write it like Et*3|(tt|)*29,m|L, with up to {MAX_LAYERS:,} layers"
        raise flags.refusal(_LAYOUT, "is not a layout", fix)
    return text.split("|") if text else []
