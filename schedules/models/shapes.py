"""Models: a transformer given by its shape, or layers that someone has timed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention. A `q_rank` of 0 projects the queries directly."""

    q_rank: int
    kv_rank: int
    nope_dim: int
    rope_dim: int
    v_dim: int


@dataclass(frozen=True)
class ExpertRouting:
    skew: float = 1.0  # the hottest expert's load over the mean
    groups: int = 1
    max_groups: int = 1  # how many groups one token may reach


@dataclass(frozen=True)
class Transformer:
    """A decoder. The fields are the scenario's `model` keys, which docs/scenario.md explains."""

    layers: int
    hidden: int
    ffn_hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    gated_mlp: bool = True
    tied_embeddings: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    norm: str = "rmsnorm"
    post_norms: bool = False
    qk_norm: bool = False
    attention_sinks: bool = False
    learned_positions: int = 0
    rotary: bool = True
    sliding_window: int = 0
    full_attention_layers: tuple[int, ...] = ()
    experts: int = 0
    top_k: int = 0
    expert_ffn_hidden: int = 0
    shared_experts: int = 0
    dense_layers: tuple[int, ...] = ()
    mtp_layers: int = 0
    mla: Latent | None = None
    routing: ExpertRouting = ExpertRouting()

    def has_experts(self, layer: int) -> bool:
        return self.experts > 0 and layer not in self.dense_layers

    def window(self, layer: int) -> int:
        """How far back this layer attends, or 0 for all the way."""
        return 0 if layer in self.full_attention_layers else self.sliding_window

    @property
    def norm_vectors(self) -> int:
        """Learned vectors in one norm."""
        return {"layernorm": 2, "rmsnorm": 1, "plain": 0}[self.norm]


@dataclass(frozen=True)
class LayerProfile:
    """One layer's measurements, for one microbatch."""

    forward_s: float = 0.0
    backward_input_s: float = 0.0
    backward_weight_s: float = 0.0
    paired_s: float | None = None
    parameters: int = 0
    output_bytes: int = 0
    saved_bytes: int = 0


@dataclass(frozen=True)
class Profiled:
    profiles: tuple[LayerProfile, ...]

    @property
    def layers(self) -> int:
        return len(self.profiles)


Model = Transformer | Profiled
