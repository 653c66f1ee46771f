"""Solutions to notebook 2. Run it, and then `%run -i solutions/02-overlap-and-memory.py`."""

from math import isclose

# %% Exercise 1
# r = b at B = 2 (N - 1)/N X/b, which is 18.75 GB/s. Above that speed only the last bucket is
# exposed. Below it, each of the other layers adds r - b, whatever the size of a bucket.
limit = 2 * (N - 1) / N * X / b
for speed in (1.1 * limit, limit, 0.9 * limit):
    r = 2 * (N - 1) / N * X / speed
    summary = simulator.run(
        toy, {"cluster.nic_bandwidth": speed, "parallel.bucket_size": X}
    ).summary()
    queued = summary["step_time_s"] - L * (f + b) - r
    print(f"{speed / 1e9:.2f} GB/s: {1e3 * abs(queued):.2f} ms beyond the last bucket")
    assert isclose(queued, (L - 1) * max(0, r - b), abs_tol=1e-7)

# %% Exercise 2
# Each all-reduce pays latency, whatever its size, so small buckets keep the network busy for over
# twice as long. Most of that hides, but it takes some of the GPU's cores from the backward. The
# largest bucket starts too late to hide at all, so the best size lies between.
gpt2 = {
    "model": "gpt2",
    "cluster": {"preset": "dgx-a100", "gpus": 64},
    "batch": {"global": 64 * 8, "micro": 8, "seq_len": 1024},
    "training": {"framework": "pytorch"},
}
runs = {
    mb: simulator.run(gpt2, {"parallel.bucket_size": mb * 1e6}).summary()
    for mb in (1, 25, 100, 400)
}
steps = {mb: run["step_time_s"] for mb, run in runs.items()}
traffic = {mb: run["overlap"]["dp"]["traffic_s"] for mb, run in runs.items()}
print(1e3 * pd.DataFrame({"step, ms": steps, "traffic, ms": traffic}).rename_axis("MB"))
assert traffic[1] > 2 * traffic[400]
assert runs[1]["breakdown_s"]["compute"] > runs[25]["breakdown_s"]["compute"]
assert min(steps.values()) < min(steps[1], steps[400])

# %% Exercise 3
# Stages 0 and 1 keep whole gradients, add up the microbatches in place, and reduce once. Stage 2
# keeps only a shard, so it must reduce-scatter after each of the m microbatches, and then gathers
# once. Stage 3 repeats all three of its collectives for each microbatch.
m = 4
for stage, halves in enumerate([2, 2, m + 1, 3 * m]):
    changes = {"cluster.gpus": n, "parallel.zero": stage, "batch.global": m * n}
    sent = simulator.run(llama, changes).summary()["sent_bytes"]["dp"]
    print(f"stage {stage}: {sent / 1e9:.1f} GB")
    assert isclose(sent, halves * 2 * P * (n - 1) / n, rel_tol=0.01)

# %% Exercise 4
# With T tokens a GPU, the forward computes for 2PT/F and gathers for about 2P/B. The backward
# doubles both. They are equal at T = F/B, which is 4,000 tokens. Above that, the traffic hides.
# Below it, the step stays as long as the traffic, so MFU falls in proportion to T.
knee = 1e14 / B
for tokens in (500, 1000, 2000, 4000, 8000):
    changes = {"cluster.gpus": n, "parallel.zero": 3, "batch.seq_len": tokens}
    mfu = simulator.run(llama, changes).summary()["mfu"]
    print(f"{tokens} tokens: MFU {mfu:.0%}")
    assert isclose(mfu, min(1, tokens / (knee * (n - 1) / n)), rel_tol=0.1)
