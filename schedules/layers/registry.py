"""The kinds of sublayer that a model can be made of."""

from collections.abc import Mapping

from schedules.layers.attention import SelfAttention
from schedules.layers.deltanet import DeltaNet
from schedules.layers.experts import Experts
from schedules.layers.latent_attention import LatentAttention
from schedules.layers.layer_embedding import LayerEmbedding
from schedules.layers.lightning import Lightning
from schedules.layers.mamba import Mamba
from schedules.layers.mlp import Mlp, WideMlp
from schedules.layers.sparse_attention import SparseAttention
from schedules.layers.sublayer import Sublayer

# A key's default may depend on the keys of the kinds before its own.
SUBLAYERS: Mapping[str, type[Sublayer]] = {
    kind.name: kind
    for kind in (
        SelfAttention,
        LatentAttention,
        SparseAttention,
        Mlp,
        WideMlp,
        Experts,
        Mamba,
        DeltaNet,
        Lightning,
        LayerEmbedding,
    )
}
