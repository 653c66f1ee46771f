"""Solutions to notebook 6. Run it, and then `%run -i solutions/06-contention.py`."""

from math import isclose

# %% Exercise 1
# The ring in order sends one GPU's worth up from each leaf, and the uplinks carry nB/r. They keep
# up until r = n, which is 4. Beyond that the time grows as r/n.
for r in (2, 4, 6, 8):
    time_s = simulator.collective("all_reduce", X, tree(r), in_order).time_s
    print(f"r = {r}: {1e3 * time_s:.1f} ms")
    assert isclose(time_s, max(1, r / n) * ring / B, rel_tol=1e-6)

# %% Exercise 2
# A step sends from 16 ms to its end at 39.5 ms. A job that starts 20 ms later sends from 36 ms, so
# only our last all-reduce meets it, and takes 7 ms and not 3.5. Over ten steps the jobs cannot keep
# apart, since each sends during more than half of its step. Only a part of the loss comes back.
staggered = two_jobs("Staggered", [*range(0, 16, 2)], [*range(1, 16, 2)])
staggered["jobs"][1]["start"] = "20ms"
one, ten = (simulator.run(staggered, {"steps": k}).summary()["step_time_s"] for k in (1, 10))
print(f"One step takes {1e3 * one:.1f} ms, and the mean of ten {1e3 * ten:.1f} ms.")
assert isclose(one, 39.5e-3 + 3.5e-3)
assert one < ten < mixed.summary()["step_time_s"]

# %% Exercise 3
# Each leaf has four transfers for four uplinks. Hashing puts each on a random one, and all four
# differ only 4!/4^4 of the time, or 9%. Two transfers on one link get half of it each, and the
# whole ring moves at the pace of its slowest hop.
hashed = tree(1)
hashed["fabric"]["routing"] = "ecmp"
slowdown = simulator.collective("all_reduce", X, hashed, hopping).time_s / (ring / B)
print(f"Hashing makes it {slowdown:.2f} times as slow.")
assert 1.5 < slowdown <= n

# %% Exercise 4
# The links between leaves and spines are the busiest. Each job has one node under a leaf, and its
# rings can fill all of that node's NICs. Both jobs together then need all of the leaf's bandwidth,
# so they stop noticing each other only at r = 1.
shipped = simulator.run("two-jobs")
shipped.plot_links()
assert shipped.summary()["busiest_link"]["tier"] == "leaf-spine"
for r in (4, 2, 1.5, 1):
    summary = simulator.run("two-jobs", {"cluster.fabric.oversubscription": r}).summary()
    print(f"r = {r}: {summary['slowdown_vs_alone']:.3f} times the step alone")
    assert (summary["slowdown_vs_alone"] < 1.002) == (r == 1)
