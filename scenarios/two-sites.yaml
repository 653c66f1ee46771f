# Llama 3.1 70B in two data centres, some 1,000 km apart. The pipeline crosses between them. Try
# --set parallel.order=tp-cp-pp-dp, which sends the gradients across, and then add
# --set training.sync.every=100 for DiLoCo.
name: Llama 3.1 70B across two sites
model: llama3.1-70b
cluster:
  preset: dgx-h100
  gpus: 512
  sites: {count: 2, bandwidth: 400Gb/s, latency: 5ms, flow_limit: 25Gb/s}
batch: {global: 1024, seq_len: 8192}
parallel: {tp: 8, pp: 4, zero: 1}
