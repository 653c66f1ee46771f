# Korthikanti et al., 2022 (arXiv:2205.05198), table 5: 13.75 s a step. This run is among those that
# the constants were fitted to.
name: GPT-3 175B on 64 A100s
model: {preset: gpt3-175b, vocab: 51200}
cluster: {preset: dgx-a100, gpus: 64}
batch: {global: 64, micro: 1, seq_len: 2048}
parallel: {tp: 8, pp: 8, schedule: interleaved, virtual_stages: 3, sequence_parallel: true}
training:
  framework: megatron
  precision: fp16  # assumed
  recompute: selective
  attention: unfused
  dropout: true
  overlap: {dp: false}
