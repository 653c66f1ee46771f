# Korthikanti et al., 2022 (arXiv:2205.05198), table 5: 71.49 s a step.
name: GPT 1T on 512 A100s
model:
  layers: 128
  hidden: 25600
  heads: 160
  vocab: 51200
  tied_embeddings: true
  learned_positions: 2048
cluster: {preset: dgx-a100, gpus: 512}
batch: {global: 512, micro: 1, seq_len: 2048}
parallel: {tp: 8, pp: 64, schedule: 1f1b, sequence_parallel: true}
training:
  framework: megatron
  precision: fp16  # assumed
  recompute: selective
  attention: unfused
  dropout: true
  overlap: {dp: false}
