# Each layer's all-reduce hides behind the next layer's backward, except the last.
# Try --set training.overlap.dp=false, or a slower NIC.
name: DDP on 4 GPUs
model:
  layers: 6
  profile: {forward: 2ms, backward_input: 2ms, backward_weight: 2ms, parameters: 25M, saved: 200MB}
cluster: {preset: ideal, gpus: 4, nic_bandwidth: 25GB/s}
batch: {global: 4, micro: 1}
training: {framework: textbook}
