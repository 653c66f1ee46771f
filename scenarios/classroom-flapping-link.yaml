# Rank 2's cable goes down twice. The first outage falls in a forward pass and costs nothing; the
# second stalls every rank's all-reduce. Try --set timeout=10ms, which makes it abort the job.
name: DDP with a flapping link
model:
  layers: 6
  profile: {forward: 2ms, backward_input: 2ms, backward_weight: 2ms, parameters: 25M, saved: 200MB}
cluster: {preset: ideal, gpus: 4, nic_bandwidth: 25GB/s}
batch: {global: 4, micro: 1}
training: {framework: textbook}
steps: 2
faults:
  - {kind: link_down, nic: 2, at: 3ms, until: 9ms}
  - {kind: link_down, nic: 2, at: 60ms, until: 80ms}
