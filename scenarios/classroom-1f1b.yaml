# The same bubble as GPipe, but stage i holds only p − i microbatches.
name: 1F1B on 4 GPUs
model:
  layers: 4
  profile: {forward: 1ms, backward_input: 1ms, backward_weight: 1ms, saved: 1000MB}
cluster: {preset: ideal, gpus: 4}
batch: {global: 8, micro: 1}
parallel: {pp: 4, schedule: 1f1b}
