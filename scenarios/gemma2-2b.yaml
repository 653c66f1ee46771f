# Gemma 2 (arXiv:2408.00118): the chips, their shape and the model sharding are published.
name: Gemma 2 2B on 512 TPU v5e
model: gemma2-2b
cluster: {preset: tpu-v5e, gpus: 512, fabric: {shape: 16x16}}  # two pods
# Assumed. The model's 8,192 tokens do not fit a v5e here, where the logits are held whole.
batch: {global: 1024, micro: 1, seq_len: 4096}
parallel: {zero: 3, shard_group: 256}  # assumed: sharded within a pod
training: {framework: pytorch, recompute: full, grad_dtype: bf16, loss: fused}  # assumed
