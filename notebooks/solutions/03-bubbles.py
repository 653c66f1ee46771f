"""Solutions to notebook 3. Run it, and then `%run -i solutions/03-bubbles.py`."""

from math import isclose


def summary_of(schedule, m=8, changes=None):
    return simulator.run(pipeline(schedule, 4, m), changes).summary()


# %% Exercise 1
# This order is ZB-H1, so it matches exactly. Stage i holds i microbatches for their W, and has
# p - i in flight, so no stage needs more memory than 1F1B's first.
def a_little_late(p, m, chunks):
    orders = []
    for stage, plain in enumerate(by_hand(p, m, chunks, backward=I)):
        weights_after = {I(stage, i + stage): W(stage, i) for i in range(m - stage)}
        order = []
        for action in plain:
            order += [action, weights_after[action]] if action in weights_after else [action]
        orders.append(order + [W(stage, i) for i in range(m - stage, m)])
    return orders


ours, theirs = summary_of(a_little_late), summary_of("zb-h1")
print(f"{1e3 * ours['step_time_s']:.0f} ms, and ZB-H1 {1e3 * theirs['step_time_s']:.0f} ms")
assert isclose(ours["step_time_s"], (8 * (f + b) + 3 * (f + b - 2 * w)) / 1e3)
assert ours["step_time_s"] == theirs["step_time_s"]
assert ours["peak_memory_bytes"] == theirs["peak_memory_bytes"]


# %% Exercise 2
# Stage 0 now wants its first backward after one forward. Stage 1 will not run that backward before
# its second forward, whose input stage 0 has not made. Each waits for the other.
def backwards(p, m, chunks):
    orders = []
    for stage in range(p):
        ahead = min(stage + 1, m)
        order = [F(stage, i) for i in range(ahead)]
        for i in range(m):
            order += [B(stage, i), F(stage, i + ahead)] if i + ahead < m else [B(stage, i)]
        orders.append(order)
    return orders


try:
    summary_of(backwards)
except simulator.ScenarioError as error:
    print(error)
    assert "deadlocks" in str(error)
else:
    raise AssertionError("the schedule should deadlock")

# %% Exercise 3
# 1F1B's bubble is 3/(m + 3), which is 20% at m = 12. ZB-H1 idles for 3 ms beside 3m ms of work, so
# its bubble is 1/(m + 1), and m = 4 is enough.
for schedule, least in (("1f1b", 12), ("zb-h1", 4)):
    enough, fewer = (summary_of(schedule, m)["bubble_fraction"] for m in (least, least - 1))
    print(f"{schedule}: {enough:.1%} at m = {least}, and {fewer:.1%} with one fewer")
    assert isclose(enough, 0.2) and fewer > 0.2

# %% Exercise 4
# With two chunks a GPU, a microbatch crosses 7 boundaries and not 3. At 10 MB a send takes 0.4 ms,
# and interleaving still wins. At 100 MB it takes 4 ms, longer than a pass, and the schedule with
# fewer sends wins.
for output, winner in (("10MB", "interleaved"), ("100MB", "1f1b")):
    network = {"model.profile.output": output, "cluster.nic_bandwidth": "25GB/s"}
    steps = {name: summary_of(name, 8, network)["step_time_s"] for name in ("1f1b", "interleaved")}
    print(output, steps)
    assert min(steps, key=steps.get) == winner
