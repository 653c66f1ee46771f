# Each layer's weights are gathered one layer ahead. Try --set parallel.prefetch=0.
name: FSDP on 4 GPUs
model:
  layers: 6
  profile: {forward: 2ms, backward_input: 2ms, backward_weight: 2ms, parameters: 25M, saved: 200MB}
cluster: {preset: ideal, gpus: 4, nic_bandwidth: 25GB/s}
batch: {global: 4, micro: 1}
parallel: {zero: 3}
training: {framework: textbook}
