# Gemma 2 (arXiv:2408.00118): the chips, their shape and the model sharding are published.
name: Gemma 2 9B on 4,096 TPU v4
model: gemma2-9b
cluster: {preset: tpu-v4, gpus: 4096, fabric: {shape: 8x16x32}}
batch: {global: 1024, micro: 1, seq_len: 8192}  # the batch is assumed
parallel: {tp: 4, zero: 3}
training: {recompute: full, grad_dtype: bf16, overlap: {tp: true}}  # assumed
