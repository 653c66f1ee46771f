# GRPO on two nodes, where the longest response keeps most GPUs idle for much of each step.
# The trainer and the generator share the GPUs. To give the generator its own, and let it run ahead:
#   --set post_training.generation.gpus=8 --set post_training.staleness=1
name: GRPO, Qwen3 8B
model: qwen3-8b
cluster: {preset: dgx-h100, gpus: 16}
batch: {global: 1024, seq_len: 8192}
parallel: {tp: 2, zero: 1}
training: {framework: megatron, recompute: full}
post_training:
  method: grpo
  prompt_len: 256
  responses: {mean: 800}
  samples_per_prompt: 8
  update_batch: 256
  reference: true
  generation: {tp: 2}
