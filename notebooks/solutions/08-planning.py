"""Solutions to notebook 8. Run it, and then `%run -i solutions/08-planning.py`."""

from math import isclose

shipped = chosen.summary()


def show(name, summary):
    step, bubble = summary["step_time_s"], summary["bubble_fraction"]
    memory = f"{summary['peak_memory_bytes'] / 1e9:.1f} GB, {summary['memory_verdict']}"
    print(f"{name}: {step:.2f} s a step, a bubble of {bubble:.1%}, {memory}")


# %% Exercise 1
# m doubles to 32, so the formula gives 15/271, or 5.5%. The simulated bubble is again a few points
# above it. The job no longer fits. The early stages hold more microbatches. And with two rounds of
# p microbatches, every chunk keeps its whole fp32 gradient from one round to the next, as a buffer.
# The people who train the model may refuse anyway. The run would have half as many updates, and
# past some size a larger batch learns less from each token.
doubled = simulator.run("llama3-405b", {"batch.global": 4096}).summary()
show("As shipped", shipped)
show("Twice the batch", doubled)
assert 0 < doubled["bubble_fraction"] - (p - 1) / (8 * 2 * m + p - 1) < 0.05
assert doubled["memory_verdict"] == "over"
grown = pd.Series(doubled["memory_bytes"]) - pd.Series(shipped["memory_bytes"])
assert grown["activations"] > 0
assert isclose(grown["buffers"], 7 / 8 * 4 * P / (8 * p), rel_tol=0.05)  # seven chunks more

# %% Exercise 2
# It would take less than twice as long. Each pipeline gets twice the microbatches, which shrinks
# the bubble, and half as many GPUs fail half as often. But as in exercise 1, those microbatches do
# not fit, so the smaller job needs more recomputation or another layout.
half = {"cluster.gpus": 8192}
halved = simulator.run("llama3-405b", half).summary()
show("Half the GPUs", halved)
longer = simulator.goodput(
    "llama3-405b", half | {"reliability.tokens": TOKENS, "reliability.trials": 2}
).summary()
print(
    f"{longer['duration_s'] / run['duration_s']:.2f} times as long, goodput {longer['goodput']:.1%}"
)
assert 1.6 < longer["duration_s"] / run["duration_s"] < 2
assert halved["bubble_fraction"] < shipped["bubble_fraction"] and longer["goodput"] > run["goodput"]
assert halved["memory_verdict"] == "over"

# %% Exercise 3
# FSDP cares. It gathers every layer's weights for one sequence, so its NICs are busy for most of
# the step. The pipeline's NICs carry a sixteenth of the layers, and are mostly idle.
growth = {}
for name in ("FSDP", "pipeline, v = 8"):
    slow = simulator.run("llama3-405b", layouts[name][0] | {"cluster.nic_bandwidth": "25GB/s"})
    slow.plot_links()
    growth[name] = slow.summary()["step_time_s"] / results[name].summary()["step_time_s"]
print(growth)
assert growth["FSDP"] > 1.5 and growth["pipeline, v = 8"] < 1.1

# %% Exercise 4
# The plan must now find a layout whose verdict is `fits`, and it takes full recomputation. That
# frees most of the memory, but adds a forward to the three forwards' worth of work in a step. So
# room to spare costs nearly a third.
opened = {"training.recompute": None, "training.recompute_modules": None}
safe = simulator.plan("llama3-405b", fixed | opened, top=1, workers=1)
simulator.plot_plan(safe)
best = safe.iloc[0]
print(f"{best['step_time_s']:.2f} s a step, in {best['peak_memory_bytes'] / 1e9:.1f} GB")
assert best["training.recompute"] == "full"
assert isclose(best["step_time_s"] / shipped["step_time_s"], 4 / 3, rel_tol=0.05)

# %% Exercise 5
# Overlap hides most of the tensor-parallel traffic, which was most of what faster links could
# shorten. After it they buy far less: two cures for one cost do not add up.
overlapped = simulator.run("llama3-405b", {"training.compile": True, "training.overlap.tp": True})
before = changes.loc["links twice as fast", "saving"] / 100
after = overlapped.what_if().set_index("change").loc["links twice as fast", "saving"]
print(f"Links twice as fast saved {before:.1%}, and now save {after:.1%}.")
assert after < before / 2

# %% Exercise 6
# Drag across one forward on the report's timeline, and again until single ops show. A layer's
# forward has two all-gathers, one before attention and one before the MLP. Each is of a whole
# sequence's activations, 2sh bytes.
chosen.write_report("llama.html")
forward = chosen.ops([0]).query("phase == 'F' and microbatch == 0 and axis == 'tp'")
gathers = forward.query("kind == 'all_gather' and layer == layer.max()")
print(gathers[["name", "start_s", "end_s", "size_bytes"]])
assert gathers["size_bytes"].tolist() == 2 * [2 * 8192 * 16384]
