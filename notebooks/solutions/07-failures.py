"""Solutions to notebook 7. Run it, and then `%run -i solutions/07-failures.py`."""

from math import isclose


def goodput(mtbf, save=C, down=D, **checkpoint):
    reliability = {
        "duration": "14d",
        "failures": {"job_mtbf": mtbf},
        "checkpoint": {"interval": "auto", "save": save, "load": R} | checkpoint,
        "recovery": {"detect": down / 2, "restart": down / 2},
        "trials": 10,
    }
    return simulator.goodput("classroom-ddp", {"reliability": reliability}).summary()


# %% Exercise 1
# Halving the failure rate helps most, since it shrinks every loss at once: the restarts, the loads,
# and the work done again. Halving C or D shrinks only one.
large = gpu_mtbf / 131072
options = {"C": (large, C / 2, D), "D": (large, C, D / 2), "the failure rate": (2 * large, C, D)}
found = {}
for name, (mtbf, save, down) in options.items():
    summary = goodput(mtbf, save, down)
    w, found[name] = summary["checkpoint_interval_s"], summary["goodput"]
    expected = w / ((mtbf + down) * math.exp(R / mtbf) * math.expm1((w + save) / mtbf))  # `exact`
    print(f"Halving {name}: expected {expected:.1%}, simulated {found[name]:.1%}")
    assert isclose(found[name], expected, abs_tol=0.015)
assert max(found, key=found.get) == "the failure rate"

# %% Exercise 2
# A checkpoint now costs only its stall, so Young's interval has 2 s in the place of C. It falls
# from 19 minutes to about 3.5, and goodput rises, since a failure loses less work.
plain, early = goodput(M), goodput(M, asynchronous=True, stall="2s")
for summary in (plain, early):
    print(f"Every {summary['checkpoint_interval_s'] / 60:.1f} min: {summary['goodput']:.1%}")
assert isclose(early["checkpoint_interval_s"], math.sqrt(2 * 2 * M), rel_tol=0.1)
assert early["goodput"] > plain["goodput"] + 0.04

# %% Exercise 3
# It matters little. All 8 microbatches pass through the slow stage, at 4.5 ms each, and the other
# three stages add at most 3 ms each to fill and drain. An early stage does a little better, since
# it works ahead while the first microbatch goes down and back.
steps = [
    simulator.run("classroom-straggler", {"faults.0.rank": stage}).summary()["step_time_s"]
    for stage in range(4)
]
for stage, step in enumerate(steps):
    print(f"Stage {stage} is slow: {1e3 * step:.1f} ms")
    assert isclose(step, 8 * 4.5e-3 + 3 * 3e-3 - (3 - stage) * 1.5e-3)

# %% Exercise 4
# The first outage, from 3 to 9 ms, falls in the forward, when DDP sends nothing. The second stalls
# an all-reduce for about 20 ms. That is longer than a timeout of 10 ms, which aborts the job.
flapping = simulator.run("classroom-flapping-link")
flapping.plot_timeline()
first = {"faults": [{"kind": "link_down", "nic": 2, "at": "3ms", "until": "9ms"}]}
assert simulator.run("classroom-flapping-link", first).summary()["slowdown_vs_healthy"] == 1
assert flapping.summary()["slowdown_vs_healthy"] > 1.1
aborted = simulator.run("classroom-flapping-link", {"timeout": "10ms"})
print(aborted)
assert aborted.summary()["status"] == "aborted"

# %% Exercise 5
# In a time t the slow job does t/1.5 of work, and the mended one t - (C + D + R). They are level at
# t = 3 (C + D + R), or 48 minutes. The simulated step slows by a little under 1.5, since its last
# all-reduce does not, and so the answer is a little later.
slowdown = ddp(4, straggler)["slowdown_vs_healthy"]
level = (C + D + R) * slowdown / (slowdown - 1)
print(f"The new GPU pays for itself after {level / 60:.0f} minutes.")
assert 3 * (C + D + R) < level < 1.1 * 3 * (C + D + R)
