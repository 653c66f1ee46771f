# The layout of NVIDIA's NeMo performance summary, with routing forced to balance: 20.8 s a step.
name: Qwen3 235B on 256 H100s
model: {preset: qwen3-235b-a22b, routing: {spread: 0}}
cluster: {preset: dgx-h100, gpus: 256}
batch: {global: 2048, micro: 1, seq_len: 4096}
parallel:
  tp: 2
  pp: 8
  ep: 32
  zero: 1  # assumed
  schedule: interleaved
  virtual_stages: 4
  layer_split: ends-lighter
training: {precision: fp8, grad_dtype: bf16}
