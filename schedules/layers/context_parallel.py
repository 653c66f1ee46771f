"""The core of attention, and the three ways to split it along the sequence."""

from dataclasses import dataclass, replace

from schedules.job import Job
from schedules.kernels import QUANTIZED, Attention, Elementwise
from schedules.layers.masks import visible, visible_by_step
from schedules.layers.recompute import keeps
from schedules.ops import Transfer
from schedules.parts import OpSequence, Part, Saved, collective, overlapped, run

NAME = "attention"


@dataclass(frozen=True)
class Heads:
    """One tensor-parallel rank's heads."""

    query: int
    kv: int
    key_dim: int
    value_dim: int

    def bytes_of(self, job: Job) -> tuple[int, int, int, int]:
        """The sizes of this rank's queries, keys, values and output."""
        size = job.tokens * job.element_bytes
        q, kv = size * self.query, size * self.kv
        return q * self.key_dim, kv * self.key_dim, kv * self.value_dim, q * self.value_dim

    def qkv_bytes(self, job: Job) -> int:
        return sum(self.bytes_of(job)[:3])


def attend(job: Job, heads: Heads, window: int, qkv_from: str = "") -> Part:
    """Causal attention over the last `window` tokens, or over all if it is 0.

    `qkv_from` names the module that makes its inputs, if that can be recomputed.
    """
    length, cp = job.seq_len, job.mesh.cp
    in_fp8 = job.fp8_attention and job.precision in QUANTIZED
    shares = visible_by_step(job, window) if job.cp_style != "ulysses" else [visible(job, window)]
    kernel = Attention(
        job.attention,
        job.micro * heads.query,
        length / cp,
        length,
        sum(shares) / len(shares),
        heads.key_dim,
        heads.value_dim,
        "fp8" if in_fp8 else "tf32" if job.precision == "tf32" else job.activation_dtype,
        job.dropout,
    )
    scores = kernel.heads * kernel.queries * kernel.keys
    qkv_bytes, output_bytes = heads.qkv_bytes(job), heads.bytes_of(job)[3]
    if job.attention == "unfused":  # the softmax's result; with dropout, its mask and result too
        kept = scores * (2 * job.element_bytes + 1 if job.dropout else job.element_bytes)
        workspace = 2 * scores * job.element_bytes if job.framework.real else 0
        if job.framework.layers.repeats_kv_when_unfused:
            kept, workspace = kept + 4 * scores, 8 * scores
            qkv_bytes = replace(heads, kv=heads.query).qkv_bytes(job)
    else:  # the softmax's statistics
        kept, workspace = 4 * job.tokens * heads.query, 0
    if job.recomputes(NAME) and job.framework.real:
        workspace += kept
    if cp > 1 and job.cp_style == "ring":
        part = _ring(job, heads, kernel, workspace, shares)
    else:
        part = (_STYLES[job.cp_style] if cp > 1 else _local)(job, heads, kernel, workspace)
    if in_fp8:
        cast = run(NAME, Elementwise(1.5 * (qkv_bytes + output_bytes), 2))
        part = replace(part, forward=cast + part.forward, input_grad=cast + part.input_grad)
        qkv_bytes //= 2
    saved = [Saved("q, k and v", qkv_bytes, qkv_from), Saved("softmax", kept, NAME)]
    # The next projection saves this too, unless it saves a cast of it or is frozen.
    if job.lora or (job.precision in QUANTIZED and not job.framework.layers.recasts):
        saved.append(Saved("attention output", output_bytes))
    part = replace(part, saved=(*part.saved, *saved), module=NAME)
    if not keeps(job, NAME):
        return part
    return replace(part, kept=(Saved(NAME, output_bytes), Saved("softmax", kept)), rerun=())


def _local(job: Job, heads: Heads, kernel: Attention, workspace: float) -> Part:
    return Part(
        run(NAME, kernel, workspace_bytes=workspace),
        run(NAME, kernel._replace(backward=True), workspace_bytes=workspace),
    )


def _ring(job: Job, heads: Heads, kernel: Attention, workspace: float, shares: list[float]) -> Part:
    """Keys and values go round a ring, and their gradients follow (arXiv:2310.01889)."""
    cp = job.mesh.cp
    _, keys, values, output = heads.bytes_of(job)
    block = kernel._replace(keys=kernel.keys / cp)
    alike = {x: _local(job, heads, block._replace(visible=x), workspace / cp) for x in set(shares)}
    steps = [alike[share] for share in shares]

    def ring_step(computing: OpSequence, blocks: int) -> OpSequence:
        if not blocks:
            return computing
        shift = tuple(
            Transfer(
                name=name,
                stream=f"cp {name}",
                kind="send_recv",
                size_bytes=blocks * (keys + values),
                role="cp-ring",
                axis="cp",
                receives=name == "receive",
            )
            for name in ("send", "receive")
        )
        return overlapped((shift,), computing) if "cp" in job.overlap else (*computing, shift)

    merge = run(NAME, Elementwise(3 * cp * output))  # partial results are summed step by step
    forward = [ring_step(step.forward, blocks) for step, blocks in zip(steps, [1] * (cp - 1) + [0])]
    backward = [
        ring_step(step.input_grad, blocks) for step, blocks in zip(steps, [1, *[2] * (cp - 2), 1])
    ]
    return Part(sum(forward, ()) + merge, sum(backward, ()) + merge)


def _all_gather(job: Job, heads: Heads, kernel: Attention, workspace: float) -> Part:
    """Every rank gathers all keys and values, in both passes, as Llama 3 did."""
    cp = job.mesh.cp
    size = cp * sum(heads.bytes_of(job)[1:3])
    local = _local(job, heads, kernel, workspace + (size if job.framework.real else 0))
    gather = collective("all_gather", size, "cp", "cp", cp)
    scatter = collective("reduce_scatter", size, "cp", "cp", cp)
    return Part(gather + local.forward, gather + local.input_grad + scatter)


def _ulysses(job: Job, heads: Heads, kernel: Attention, workspace: float) -> Part:
    """All-to-alls trade the split by sequence for a split by heads (arXiv:2309.14509)."""
    cp = job.mesh.cp
    whole = kernel._replace(heads=kernel.heads / cp, queries=kernel.keys)
    local = _local(job, heads, whole, workspace)
    q, k, v, out = (collective("all_to_all", size, "cp", "cp", cp) for size in heads.bytes_of(job))
    return Part(
        q + k + v + local.forward + out,
        out + local.input_grad + q + k + v,
        saved=(Saved("attention output by heads", heads.bytes_of(job)[3]),),
    )


_STYLES = {"all-gather": _all_gather, "ulysses": _ulysses}
