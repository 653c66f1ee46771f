# Table 1 of pytorch/torchtitan's benchmarks/llama3_h100_202412_torchtitan.md (at b5bcd76), with
# FSDP and torch.compile: 2.46 s a step, and 82.7 GB reserved.
name: Llama 3.1 8B under torchtitan on 8 H100s
model: llama3.1-8b
cluster:
  preset: dgx-h100
  gpus: 8
  gpu: {memory: 95GiB, memory_bandwidth: 2.4TB/s, power_limit: 500W}  # not the usual H100
batch: {global: 16, micro: 2, seq_len: 8192}  # the length is assumed
parallel: {zero: 3}
training:
  framework: torchtitan-0.2
  compile: true
  recompute: per-op
  attention: flash2  # assumed
