# All forwards, then all backwards. The bubble is (p − 1) / (m + p − 1) = 3/11.
name: GPipe on 4 GPUs
model:
  layers: 4
  profile: {forward: 1ms, backward_input: 1ms, backward_weight: 1ms, saved: 1000MB}
cluster: {preset: ideal, gpus: 4}
batch: {global: 8, micro: 1}
parallel: {pp: 4, schedule: gpipe}
