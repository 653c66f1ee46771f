"""Solutions to notebook 4. Run it, and then `%run -i solutions/04-tensor-and-context.py`."""

from math import isclose


def gpt3_on(t, nics, changes=None):
    size = {"cluster.gpus": t, "cluster.nics_per_node": nics, "parallel.tp": t}
    return simulator.run(gpt3, size | (changes or {})).summary()


# %% Exercise 1
# Overlap sends each piece of a collective beside a piece of the product, and so wins back several
# points of MFU. It can hide no more traffic than there is compute. With two NICs the traffic at
# t = 16 is over twice the compute, so the cliff stays.
overlap = {"training.overlap.tp": True}
simulator.run(gpt3, layer | overlap | {"cluster.gpus": 8, "parallel.tp": 8}).plot_timeline(
    ranks=[0]
)
inside, across = gpt3_on(8, 2, overlap)["mfu"], gpt3_on(16, 2, overlap)["mfu"]
print(f"t = 8: from {runs[2, 8]['mfu']:.1%} to {inside:.1%}")
print(f"t = 16: from {runs[2, 16]['mfu']:.1%} to {across:.1%}")
assert inside > runs[2, 8]["mfu"] + 0.02
assert across < 0.6 * inside

# %% Exercise 2
# TP sends about 20 sbh bytes for every layer. A pipeline sends 2 sbh once a microbatch at each
# boundary, however many layers a stage has, and the eight GPUs of a stage each send an eighth.
piped = gpt3_on(8, 2, {"cluster.gpus": 16, "parallel.pp": 2})
print(f"tp 16: {runs[2, 16]['sent_bytes']['tp'] / 1e9:.1f} GB, MFU {runs[2, 16]['mfu']:.1%}")
print(f"pp 2: {piped['sent_bytes']['pp'] / 1e9:.1f} GB, MFU {piped['mfu']:.1%}")
assert isclose(piped["sent_bytes"]["pp"], 2 * 2048 * 16 * 12288 / 8, rel_tol=0.05)
assert piped["mfu"] > 1.5 * runs[2, 16]["mfu"]

# %% Exercise 3
# With 8 heads of keys and values for 32 of queries, a block is a quarter of the size, and the
# attention costs the same. So the threshold falls to a quarter: T = F/2B, or 2,000 tokens.
for T in (1000, 1500, 2000, 4000):
    ring = simulator.run(long, {"model.kv_heads": 8, "batch.seq_len": c * T})
    forward = ring.ops([0]).query("phase == 'F'")
    busy = forward.query("stream == 'compute'").eval("end_s - start_s").sum()
    waiting = abs(forward["end_s"].max() - busy)
    print(f"{T} tokens a GPU: {1e3 * waiting:.2f} ms of waiting")
    assert isclose(waiting, (c - 1) * max(0, T * h / B - 2 * T**2 * h / F), abs_tol=1e-6)

# %% Exercise 4
# Ulysses makes all-to-alls of the queries, keys, values and output in each pass, and so always
# waits for 16 T h (c - 1)/c / B. That is less than the ring sends, so it wins on short sequences,
# where the ring hides little. The ring wins as T nears its threshold of 8,000.
for T, ring in rings.items():
    ulysses = simulator.run(
        long, {"parallel.cp_style": "ulysses", "batch.seq_len": c * T}
    ).summary()
    gain = ring.summary()["step_time_s"] - ulysses["step_time_s"]
    print(f"{T} tokens a GPU: Ulysses is quicker by {1e3 * gain:.2f} ms")
    assert isclose(
        ulysses["overlap"]["cp"]["traffic_s"], 16 * T * h * (c - 1) / c / B, rel_tol=0.01
    )
    assert (gain > 0) == (T <= 4000)

# %% Exercise 5
# GPT-2's kernels are so short that the GPU waits for the host to launch them. Splitting a layer
# shortens each kernel and launches more of them, so the step gets no quicker on more GPUs. Traffic
# weighs more too: it grows as h and the compute as h squared, and h is a sixteenth of GPT-3's.
small = {
    t: simulator.run(
        gpt3 | {"model": "gpt2"}, {"cluster.gpus": t, "parallel.tp": t, "batch.seq_len": 1024}
    )
    for t in (1, 2, 4)
}
small_mfu = pd.Series({t: 100 * result.summary()["mfu"] for t, result in small.items()})
plt.figure()
small_mfu.plot(style="o-", xlabel="tensor-parallel GPUs, t", ylabel="MFU, %", ylim=0)
print(small[4])
parts = small[4].summary()["breakdown_s"]
assert small_mfu[4] < small_mfu[1] / 2 and runs[8, 4]["mfu"] > 0.8 * runs[8, 1]["mfu"]
assert parts["waiting"] > parts["compute"] + parts["tp"]
