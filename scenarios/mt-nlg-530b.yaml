# Korthikanti et al., 2022 (arXiv:2205.05198), table 5: 37.83 s a step.
name: MT-NLG 530B on 280 A100s
model: {preset: mt-nlg-530b, vocab: 51200}
cluster: {preset: dgx-a100, gpus: 280}
batch: {global: 280, micro: 1, seq_len: 2048}
parallel: {tp: 8, pp: 35, schedule: interleaved, virtual_stages: 3, sequence_parallel: true}
training:
  framework: megatron
  precision: fp16  # assumed
  recompute: selective
  attention: unfused
  dropout: true
  overlap: {dp: false}
