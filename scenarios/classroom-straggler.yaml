# One slow GPU sets the pace of a whole pipeline: the others wait for it.
# Try --set faults.0.rank=3, or --set faults.0.until=10ms.
name: 1F1B with a straggler
model:
  layers: 4
  profile: {forward: 1ms, backward_input: 1ms, backward_weight: 1ms, saved: 200MB}
cluster: {preset: ideal, gpus: 4}
batch: {global: 8, micro: 1}
parallel: {pp: 4, schedule: 1f1b}
faults:
  - {kind: straggler, rank: 1, slowdown: 1.5}
