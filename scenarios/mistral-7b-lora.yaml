# A benchmark of foundation-model-stack/fms-acceleration (scripts/benchmarks/refs/a100_80gb.csv at
# 876e2ed), with Hugging Face's Trainer and peft: 4.93 s a step, and 26.7 GB allocated.
name: Mistral 7B with LoRA on one A100
model: mistral-7b-v0.1
cluster: {preset: dgx-a100, gpus: 1}  # the source names the GPU; the server is assumed
batch: {global: 4, micro: 4, seq_len: 4096}  # the length is inferred from its tokens a second
training:
  framework: transformers-4
  lora: {rank: 16, targets: [q, k, v, out]}
  recompute: full
