# Most documents are short and a few fill a sequence, so replicas and stages wait for the longest.
name: Llama 3 8B on long-tailed documents
model: llama3.1-8b
cluster: {preset: dgx-h100, gpus: 64}
batch:
  global: 32
  seq_len: 131072
  documents: {median: 2000, sigma: 2}  # assumed
parallel: {tp: 8, pp: 2, zero: 1}
training: {recompute: full}
