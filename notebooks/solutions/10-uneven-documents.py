"""Solutions to notebook 10. Run it, and then `%run -i solutions/10-uneven-documents.py`."""

from math import isclose


def over_the_mean(scenario, changes=None):
    summary = simulator.run(scenario, changes).summary()
    return summary["step_time_s"] / summary["breakdown_s"]["compute"] - 1


# %% Exercise 1
# A microbatch of four is short only if all four documents are, which is 59% of the time. So a row
# is padded to 3,990 tokens on average, and holds 1,920 real ones: 52% is padding. The step is four
# long rows, unless all 32 documents are short.
all_short = (1 - q) ** 4
real, padded = q * 8192 + (1 - q) * 1024, all_short * 1024 + (1 - all_short) * 8192
expected = 32 * real / (4e-3 * (long - (1 - q) ** 32 * (long - short)))
fours = simulator.run(job(8, mixed, "padded"), {"batch.micro": 4, "batch.global": 32}).summary()
print(f"Padding is {1 - real / padded:.0%} of the tokens.")
print(f"Tokens a second: {expected:,.0f} by formula, and {fours['tokens_per_s']:,.0f} simulated")
assert isclose(fours["tokens_per_s"], expected, rel_tol=0.02)

# %% Exercise 2
# It loses more. A longer sequence holds more documents, which evens their number out. But it also
# cuts the tail later, and a document's attention grows as the square of its length.
shorter, longer = (
    over_the_mean(job(8, tailed, "packed"), {"batch.seq_len": n}) for n in (8192, 65536)
)
print(f"Over the mean: {shorter:.0%} at 8,192 tokens, and {longer:.0%} at 65,536")
assert longer > 1.5 * shorter

# %% Exercise 3
# A pipeline still fills and drains, which is the bubble of (p - 1)/(m + p - 1). A little comes on
# top of that. Balancing evens out each replica's total and not its microbatches, so a stage with a
# light one waits for its neighbour's heavy one.
piped = simulator.run(job(4, tailed, "balanced", microbatches=4) | {"parallel": {"pp": 2}})
piped.plot_timeline()
m = 16 // 2  # two replicas share the batch
print(f"A bubble of {piped.summary()['bubble_fraction']:.1%}, against {1 / (m + 1):.1%}")
assert 1 < piped.summary()["bubble_fraction"] * (m + 1) < 1.3

# %% Exercise 4
# The result says that uneven documents add about a fifth. Replicas wait for the slowest, and stages
# for each other's heavy microbatches. `balanced` wins back most of that: nearly all of the waiting,
# and a part of the bubble, which stays above the 1/9 of even microbatches.
packed = simulator.run("long-documents")
print(packed)
dealt = simulator.run("long-documents", {"batch.packing": "balanced"})
before, after = (result.summary() for result in (packed, dealt))
print(pd.DataFrame({"packed": before["breakdown_s"], "balanced": after["breakdown_s"]}))
print(f"The step falls from {before['step_time_s']:.1f} s to {after['step_time_s']:.1f} s.")
assert 1.1 < before["step_time_s"] / after["step_time_s"] < 1.2
assert after["breakdown_s"]["waiting"] < before["breakdown_s"]["waiting"] / 4
assert after["bubble_fraction"] > 1 / (8 + 1)
