# Two chunks a rank halve the bubble's time.
name: Interleaved 1F1B on 4 GPUs
model:
  layers: 8
  profile: {forward: 0.5ms, backward_input: 0.5ms, backward_weight: 0.5ms, saved: 500MB}
cluster: {preset: ideal, gpus: 4}
batch: {global: 8, micro: 1}
parallel: {pp: 4, schedule: interleaved, virtual_stages: 2}
