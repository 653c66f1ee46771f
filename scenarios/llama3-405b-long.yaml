# The Llama 3 paper (arXiv:2407.21783), section 3.3: 380 TFLOP/s a GPU, by a FLOP count that it
# does not state.
name: Llama 3 405B at 131,072 tokens on 16,384 H100s
model: llama3.1-405b
cluster:
  preset: dgx-h100
  gpus: 16384
  fabric: {kind: fat-tree, nodes_per_leaf: 2, nodes_per_pod: 384, oversubscription: 7}
batch: {global: 128, micro: 1, seq_len: 131072}
parallel:
  tp: 8
  cp: 16
  pp: 16
  cp_style: all-gather
  order: tp-cp-pp-dp
  zero: 2
  schedule: interleaved
  virtual_stages: 8
  layer_split: ends-lighter
training:
  framework: pytorch
  grad_dtype: fp32
  recompute: selective  # assumed, as in llama3-405b
  recompute_modules: [norm, activation]
