# A hybrid of Mamba-2, experts and attention, in the layout of Megatron-Bridge's recipe for H100s.
# Assumed: bf16, and full recomputation so that it fits.
name: Nemotron 3 Nano on 16 H100s
model: nemotron-3-nano
cluster: {preset: dgx-h100, gpus: 16}
batch: {global: 128, micro: 1, seq_len: 8192}
parallel: {ep: 8, zero: 1}
training: {grad_dtype: bf16, recompute: full}
