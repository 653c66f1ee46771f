"""Solutions to notebook 11. Run it, and then `%run -i solutions/11-reading-a-trace.py`."""

from math import isclose


def plant(name, changes, ranks=range(N)):
    simulator.run(job, changes).write_rank_traces(folder / name, ranks=ranks)
    traces[name] = simulator.trace(folder / name)


def extra_s(name):
    return traces[name].summary()["step_time_s"] - traces["healthy"].summary()["step_time_s"]


def causes(name):
    found = [cause["cause"] for cause in simulator.diff(job, folder / name)["causes"]][:2]
    print(f"{name}: {1e3 * extra_s(name):.1f} ms slower. The first causes: {found}")
    return found


# %% Exercise 1
# A slow host leaves the GPU with nothing to run, so idle time grows. Slow GEMMs make compute grow.
# Both touch every rank alike, which tells them from Monday's straggler.
for name, changes, column in [
    ("host", {"calibration.launch": 20}, "idle, ms"),
    ("gemm", {"calibration.gemm": 1.5}, "compute, ms"),
]:
    plant(name, changes)
    growth = (ranks(name) - ranks("healthy")).mean()
    print(growth)
    assert growth.idxmax() == column
    assert name in causes(name)[0].lower()

# %% Exercise 2
# They do not add up. On Tuesday the transfers set the pace, and the GPUs have time to spare, so
# most of the straggler's extra compute hides behind them. `diff` still finds both.
plant("both", {"faults": planted["monday"]["faults"] + planted["tuesday"]["faults"]})
found = causes("both")
assert extra_s("tuesday") <= extra_s("both") < extra_s("tuesday") + extra_s("monday") / 2
assert found == ["network: dp transfers", "straggler: late rank 2"]

# %% Exercise 3
# With one rank there is no shortest duration to compare with, so waiting cannot be told from
# transfer. `diff` blames the collectives, and warns that a late rank would look the same.
plant("one rank", planted["monday"], ranks=[0])
warnings = simulator.diff(job, folder / "one rank")["warnings"]
print(*warnings, sep="\n")
assert causes("one rank")[0] == "network: dp transfers"
assert any("straggler" in warning for warning in warnings)

# %% Exercise 4
# It does. At 80% the transfers still hide behind the compute, so the step hardly grows. But the
# formula uses the transfers' own time, hidden or not, and shows the slow link before it costs much.
plant("mild", {"faults": [{"kind": "slow_link", "nic": 1, "bandwidth": "80%"}]})
rates = {}
for name in ("healthy", "mild"):
    total = pd.DataFrame(traces[name].summary()["collectives"]).sum(numeric_only=True)
    rates[name] = (N - 1) / N * total["size_bytes"] / total["transfer_s"]
print(
    f"{1e3 * extra_s('mild'):.1f} ms slower, at {rates['mild'] / rates['healthy']:.0%} of the rate"
)
assert extra_s("mild") < 0.05 * traces["healthy"].summary()["step_time_s"]
assert isclose(rates["mild"] / rates["healthy"], 0.8, abs_tol=0.05)

# %% Exercise 5
# Look straight down from the start of the all-gather to rank 2. A rank asks for a layer's weights
# as it begins the layer before, so the transfer starts just as an MLP of rank 2 ends.
traces["monday"].write_report("monday.html")
ops = traces["monday"].ops(range(N))
start = ops.query("rank == 0 and kind == 'all_gather'")["start_s"].iloc[4]
kernels = ops.query("kind == 'compute' and end_s <= @start + 1e-6")
last = kernels.loc[kernels["end_s"].idxmax()]
print(f"The fifth all-gather starts at {1e3 * start:.2f} ms.")
print(f"On rank {last['rank']}, {last['name']} ends at {1e3 * last['end_s']:.2f} ms.")
assert last["rank"] == 2 and "mlp" in last["name"]
assert isclose(last["end_s"], start, abs_tol=2e-5)
