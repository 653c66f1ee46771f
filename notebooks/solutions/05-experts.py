"""Solutions to notebook 5. Run it, and then `%run -i solutions/05-experts.py`."""

from math import isclose


def step_s(result):
    return result.summary()["step_time_s"]


# %% Exercise 1
# The step waits for the busiest GPU, not the busiest expert. The popular expert now shares its GPU
# with seven others, each a little under the mean, so that GPU has (2 + 7 × 62/63)/8 of its share.
even, uneven = (simulator.run(moe, {"model.experts": 64, "model.routing.skew": x}) for x in (1, 2))
load = (2 + 7 * 62 / 63) / 8
extra = step_s(uneven) - step_s(even)
print(f"{1e3 * extra:.1f} ms more, against {1e3 * (step_s(skewed) - step_s(balanced)):.1f} ms")
assert isclose(extra, (load - 1) * (E + all_to_alls(e)), rel_tol=0.02)

# %% Exercise 2
# A falls as 1/B, so 2A = C at about 2.3 GB/s. Pairs save at best min(C, 2A) of C + 2A, which is
# greatest there. On a faster link there is little to hide, and on a slower one little to hide it.
level = B * 2 * all_to_alls(e) / C
saved = {}
for times in (1 / 4, 1, 4):
    apart, paired = (step_s(pipeline(on, 16, times * level)) for on in (False, True))
    saved[times] = 1 - paired / apart
    print(f"{times * level / 1e9:.1f} GB/s: pairs save {saved[times]:.0%}")
assert max(saved, key=saved.get) == 1

# %% Exercise 3
# They cannot. Pairs hide transfers behind compute, but the busy GPU's compute is itself the
# limit. It has (skew - 1) E more to do for each of two layers and 16 microbatches, in any order.
changes = stack | {"training.overlap.ep": True, "batch.global": e * 16, "model.routing.skew": 2}
extra = step_s(simulator.run(moe, changes)) - step_s(pipeline(True, 16))
print(f"The step grows by {extra:.2f} s, and the busy GPU's work by {2 * 16 * E:.2f} s.")
assert extra >= 2 * 16 * E

# %% Exercise 4
# A token crosses the network once for each node that it visits. Without the limit, its 8 experts
# lie on 8 (1 - (7/8)^8), or about 5.3, of the 8 nodes, and not on at most 4. The time in flight
# grows nearly in that ratio. Pairs hide much of the growth, so the step grows by less.
free = simulator.run("deepseek-v3", {"model.routing.max_groups": 8}).summary()
before = deepseek["overlapped"]
in_flight = free["overlap"]["ep"]["traffic_s"]
print(f"In flight: from {before['all-to-alls in flight']:.2f} s to {in_flight:.2f} s")
print(f"The step: from {before['step']:.2f} s to {free['step_time_s']:.2f} s")
assert isclose(in_flight / before["all-to-alls in flight"], 2 * (1 - (7 / 8) ** 8), rel_tol=0.15)
assert 0 < free["step_time_s"] - before["step"] < in_flight - before["all-to-alls in flight"]
