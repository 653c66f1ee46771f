# The Llama 3 paper (arXiv:2407.21783), section 3.3: 400 TFLOP/s a GPU, which is 6.6 s a step.
name: Llama 3 405B on 16,384 H100s
model: llama3.1-405b
cluster:
  preset: dgx-h100
  gpus: 16384
  fabric: {kind: fat-tree, nodes_per_leaf: 2, nodes_per_pod: 384, oversubscription: 7}
batch: {global: 2048, micro: 1, seq_len: 8192}
parallel:
  tp: 8
  pp: 16
  order: tp-cp-pp-dp
  zero: 2
  schedule: interleaved
  virtual_stages: 8
  layer_split: ends-lighter
training:
  framework: pytorch
  grad_dtype: fp32
  overlap: {tp: false}  # assumed: the paper does not say
  # Meta fitted this without recomputation, by freeing tensors early. That is not modelled, so
  # this takes the lightest recomputation that fits.
  recompute: selective
  recompute_modules: [norm, activation]
reliability:  # for `clustersim goodput`: the paper's 54 days, and its table of interruptions
  failures: llama3
  recovery: {detect: 60s}  # assumed
