# Gemma 2 (arXiv:2408.00118): the chips, their shape and the model sharding are published.
name: Gemma 2 27B on 6,144 TPU v5p
model: gemma2-27b
cluster: {preset: tpu-v5p, gpus: 6144, fabric: {shape: 8x24x32}}
batch: {global: 768, micro: 1, seq_len: 8192}  # the batch is assumed
parallel: {tp: 8, zero: 3}
training: {recompute: full, grad_dtype: bf16, overlap: {tp: true}}  # assumed
