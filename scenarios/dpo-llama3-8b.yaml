# DPO with TRL's defaults, on FSDP. It is an example, and no measured run.
# Try training.lora.rank=16, where the base model is the reference, or post_training.reference=false,
# which stands for precomputed log-probs.
name: DPO on Llama 3.1 8B
model: llama3.1-8b
cluster: {preset: dgx-h100, gpus: 8}
batch: {global: 64, micro: 2, seq_len: 2048}  # in pairs, each of a chosen and a rejected sequence
parallel: {zero: 3}
training: {framework: trl}
post_training: {method: dpo}
