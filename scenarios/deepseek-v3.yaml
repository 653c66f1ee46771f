# DeepSeek's V3 report (arXiv:2412.19437) and hardware paper (arXiv:2505.09343): 19.9 s a step.
name: DeepSeek-V3 on 2,048 H800s
model: {preset: deepseek-v3, routing: {spread: 0}}  # assumed, as in its published profile
cluster: {preset: h800, gpus: 2048, fabric: multi-plane}
batch: {global: 15360, micro: 1, seq_len: 4096}
parallel:
  pp: 16
  ep: 64
  zero: 1
  schedule: dualpipe
  layer_split: [4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 1]  # assumed: the last has two heads
training:
  framework: hai-llm
  precision: fp8
  fp8_scaling: block
  grad_dtype: fp32
  moment_dtype: bf16
  recompute: selective
  recompute_modules: [norm, mla, activation]
