# NVIDIA-NeMo/Megatron-Bridge's docs/performance-summary-archive.md (at 067f987), release 26.04 in
# mxfp8, with routing forced to balance: 15.63 s a step.
name: DeepSeek-V3 on 256 GB200s
model: {preset: deepseek-v3, routing: {spread: 0}}
cluster: {preset: gb200-nvl72, gpus: 256}
batch: {global: 4096, micro: 1, seq_len: 4096}
parallel:
  pp: 4
  ep: 64
  zero: 1
  schedule: interleaved
  virtual_stages: 4
  layer_split: [4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 1]  # assumed, from that release's recipe
training:  # but for the precision, all assumed from that recipe
  precision: mxfp8
  grad_dtype: bf16
  moment_dtype: bf16
  dispatcher: hybridep
  cuda_graphs: [attention, router]
  recompute: selective
  recompute_modules: [mlp]
