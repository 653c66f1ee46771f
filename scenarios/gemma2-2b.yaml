# Gemma 2 (arXiv:2408.00118): the chips, their shape and the model sharding are published.
name: Gemma 2 2B on 512 TPU v5e
model: gemma2-2b
cluster: {preset: tpu-v5e, gpus: 512, fabric: {shape: 16x16}}  # two pods
batch: {global: 1024, micro: 1, seq_len: 4096}  # assumed; the model's context is 8,192 tokens
parallel: {zero: 3, shard_group: 256}  # assumed: sharded within a pod
training: {framework: pytorch, recompute: full, grad_dtype: bf16, loss: fused}  # assumed
