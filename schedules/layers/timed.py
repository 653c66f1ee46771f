"""A layer that someone has timed, in place of one with a shape: the keys of `model.profile`."""

from dataclasses import dataclass

from schedules.keys import Condition, key
from schedules.layers.context import Context
from schedules.layers.sublayer import Sublayer
from schedules.ops import Compute
from schedules.parts import OpSequence, Part, Saved, Weight

_HANDED_ON = Condition(
    lambda job: job.mesh.pp > 1 or job.recompute == "full", "without pp or recompute: full"
)


@dataclass(frozen=True, kw_only=True)
class Timed(Sublayer):
    """One layer's measurements, for a microbatch of `micro` sequences."""

    name = "layer"
    axes = ()

    forward_s: float = key(
        0, "time of one layer's forward, for one microbatch", name="forward", unit="time"
    )
    backward_input_s: float = key(
        0, "time of its input gradient", name="backward_input", unit="time"
    )
    backward_weight_s: float = key(
        0, "time of its weight gradient", name="backward_weight", unit="time"
    )
    paired_s: float | None = key(
        None,
        "time of a forward and a backward run as a pair (their sum)",
        name="paired",
        unit="time",
    )
    parameters: float = key(0, "its parameter count", unit="count")
    output_bytes: float = key(
        0, "bytes that it hands on", name="output", unit="size", applies=(_HANDED_ON,)
    )
    saved_bytes: float = key(0, "bytes that it keeps for the backward", name="saved", unit="size")
    micro: int = key(1, "sequences in that microbatch; times and sizes scale to `batch.micro`")
    input_bytes: int = 0

    @property
    def alone_s(self) -> float:
        """Its forward and its backward, run apart."""
        return self.forward_s + self.backward_input_s + self.backward_weight_s

    @property
    def paired_scale(self) -> float:
        return self.paired_s / self.alone_s if self.paired_s is not None and self.alone_s else 1.0

    @property
    def has_weights(self) -> bool:
        return self.parameters > 0

    def parts(self, ctx: Context) -> list[Part]:
        scale = ctx.micro / self.micro

        def timed(time_s: float) -> OpSequence:
            return ((Compute(name=self.name, time_s=time_s * scale),),)

        elements = round(self.parameters)
        part = Part(
            timed(self.forward_s),
            timed(self.backward_input_s),
            timed(self.backward_weight_s),
            saved=(Saved("activations", self.saved_bytes * scale),),
            deferred_bytes=self.saved_bytes * scale,
            weights=(Weight("parameters", (elements,)),) if elements else (),
        )
        return [part]

    def stream_bytes(self, ctx: Context) -> tuple[int, int]:
        scale = ctx.micro / self.micro
        return round(self.input_bytes * scale), round(self.output_bytes * scale)
