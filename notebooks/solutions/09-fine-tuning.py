"""Solutions to notebook 9. Run it, and then `%run -i solutions/09-fine-tuning.py`."""

from math import isclose


def state_of(summary):
    return sum(summary["memory_bytes"][part] for part in ("parameters", "gradients", "optimizer"))


# %% Exercise 1
# A grows in proportion to the rank. LoRA's 2P + 16A is half of 8P when A = P/8, which is at a rank
# of about 380.
half = round(r * P / 8 / A)
for rank in (64, 256, half):
    changes = {"training.lora": adapters | {"rank": rank}, "batch.seq_len": 8}
    held = state_of(simulator.run(job, changes).summary())
    print(f"rank {rank}: {held / 1e9:.1f} GB")
    assert isclose(held, 2 * P + 16 * A * rank / r, rel_tol=0.01)
assert isclose(held, 8 * P / 2, rel_tol=0.01)

# %% Exercise 2
# Recomputation adds a forward to both. A full step is three forwards' worth: the forward, the
# inputs' gradients and the weights' gradients. LoRA skips the last, so one more forward adds up to
# a half and not a third. Both shares are a little less, since the head is not recomputed.
added = {}
for name in ("full", "LoRA"):
    without, with_it = (
        simulator.run(job, methods[name][0] | {"training.recompute": how}).summary()["step_time_s"]
        for how in ("none", "full")
    )
    added[name] = with_it / without - 1
    print(f"{name}: from {without:.2f} s to {with_it:.2f} s, or {added[name]:.0%} more")
assert 0.2 < added["full"] < 1 / 3 < added["LoRA"] < 1 / 2

# %% Exercise 3
# In fp32 the weight, the gradient and the two moments take 16 bytes, so a GPU holds 16P/8, or
# 16 GB. With four microbatches the Trainer reduces only after the last, so each GPU holds whole
# gradients meanwhile. They are in bf16, so they take 2P, and the summary counts them as buffers.
sharded = job | {"cluster": {"preset": "dgx-h100", "gpus": 8}, "parallel": {"zero": 3}}
one, four = (
    simulator.run(sharded, {"batch.global": n, "batch.seq_len": 8}).summary() for n in (8, 32)
)
print(pd.DataFrame({"one microbatch": one["memory_bytes"], "four": four["memory_bytes"]}) / 1e9)
assert isclose(state_of(one), 16 * P / 8, rel_tol=0.05)
assert isclose(four["memory_bytes"]["buffers"], 2 * P, rel_tol=0.15)

# %% Exercise 4
# The logits take 12sV, or 25 GB of the 36. So the cure is a loss that never holds them all, and
# the advice names one.
too_long = simulator.run(job, qlora | {"batch.seq_len": 16384})
print(too_long)
assert too_long.summary()["memory_verdict"] == "over"
assert "training.loss" in too_long.summary()["memory_advice"][0]
