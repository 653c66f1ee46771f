# Two FSDP jobs whose nodes alternate under the same leaves, so their rings share the uplinks of a
# 4:1 fat tree. Try --set cluster.fabric.oversubscription=1.
name: Two jobs on one fat tree
cluster:
  preset: dgx-h100
  gpus: 64
  fabric: {kind: fat-tree, nodes_per_leaf: 2, oversubscription: 4}
parallel: {zero: 3}
training: {framework: pytorch}
jobs:
  - name: Llama 3 8B
    model: llama3.1-8b
    batch: {global: 64, micro: 1, seq_len: 4096}
    placement: {nodes: [0, 2, 4, 6]}
  - name: OLMo 7B
    model: olmo-7b
    batch: {global: 128, micro: 2, seq_len: 2048}
    placement: {nodes: [1, 3, 5, 7]}
    start: 100ms
