"""Makes fake CPU tensors take CUDA's kernels, since autograd needs a GPU for fake CUDA tensors."""

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

aten = torch.ops.aten
plain_rms_norm, plain_layer_norm, plain_pow = F.rms_norm, F.layer_norm, torch.pow


@torch.library.custom_op("recorded::rms_norm", mutates_args=())
def norm_forward(x: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    raise NotImplementedError("only for fake tensors")


@norm_forward.register_fake
def _(x, weight):
    return x.new_empty(x.shape), x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)


class FusedNorm(torch.autograd.Function):
    """Saves what aten._fused_rms_norm saves on CUDA; on a CPU that op is decomposed."""

    @staticmethod
    def forward(ctx, x, weight):
        out, rstd = norm_forward(x, weight)
        ctx.save_for_backward(x, weight, rstd)
        return out

    @staticmethod
    def backward(ctx, grad):
        x, weight, rstd = ctx.saved_tensors
        return aten._fused_rms_norm_backward(grad, x, weight.shape, rstd, weight, [True, True])


def rms_norm(x, shape, weight=None, eps=None):
    if torch.compiler.is_compiling():
        return plain_rms_norm(x, shape, weight, eps)
    if isinstance(x, DTensor):
        out = FusedNorm.apply(x.to_local(), weight.to_local())
        return DTensor.from_local(out, x.device_mesh, x.placements, run_check=False)
    return FusedNorm.apply(x, weight)


def attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, **_):
    assert attn_mask is None
    q, k, v = q.bfloat16(), k.bfloat16(), v.bfloat16()  # as autocast does
    if q.shape[-1] != v.shape[-1]:
        return aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, is_causal)[0]
    return aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal, scale=scale)[0]


def power(x, exponent):
    """CUDA's autocast runs pow in fp32 and the CPU's does not. GPT-2's GELU uses it."""
    return plain_pow(x.float() if torch.is_autocast_enabled("cpu") else x, exponent)


def layer_norm(x, shape, weight=None, bias=None, eps=1e-5):
    """CUDA's autocast runs this in fp32 too."""
    if torch.is_autocast_enabled("cpu"):
        x, weight, bias = (each if each is None else each.float() for each in (x, weight, bias))
    return plain_layer_norm(x, shape, weight, bias, eps)


def install():
    F.rms_norm, F.layer_norm, F.scaled_dot_product_attention = rms_norm, layer_norm, attention
