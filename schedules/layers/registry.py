"""The kinds of sublayer that a model can be made of."""

from collections.abc import Mapping

from schedules.layers.attention import SelfAttention
from schedules.layers.deltanet import DeltaNet
from schedules.layers.experts import Experts
from schedules.layers.latent_attention import LatentAttention
from schedules.layers.mamba import Mamba
from schedules.layers.mlp import Mlp
from schedules.layers.sublayer import Sublayer

# A key's default may depend on the keys of the kinds before its own.
SUBLAYERS: Mapping[str, type[Sublayer]] = {
    kind.name: kind for kind in (SelfAttention, LatentAttention, Mlp, Experts, Mamba, DeltaNet)
}
