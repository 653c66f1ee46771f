# OLMo (arXiv:2402.00838): FSDP, 4,096 tokens a microbatch, gradients reduced in fp32.
name: OLMo 7B on 256 A100s
model: olmo-7b
cluster: {preset: dgx-a100-40gb, gpus: 256}  # assumed
batch: {global: 2048, micro: 2, seq_len: 2048}
parallel: {zero: 3}
training: {framework: pytorch, grad_dtype: fp32}
