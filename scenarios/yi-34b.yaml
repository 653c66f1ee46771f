# Yi (arXiv:2403.04652): ZeRO-1 with tensor and pipeline parallelism.
name: Yi 34B on 256 A100s
model: yi-34b
cluster: {preset: dgx-a100, gpus: 256}  # assumed
batch: {global: 1024, micro: 1, seq_len: 4096}  # the batch is assumed
parallel: {tp: 4, pp: 4, zero: 1}  # the degrees are assumed
