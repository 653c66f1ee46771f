# Mistral has not published a recipe: the cluster, the batch and the layout are all assumed.
name: Mixtral 8x22B on 256 H100s
model: mixtral-8x22b
cluster: {preset: dgx-h100, gpus: 256}
batch: {global: 512, micro: 1, seq_len: 4096}
parallel: {tp: 2, pp: 8, ep: 8, zero: 1, schedule: interleaved, virtual_stages: 7}
