"""Solutions to notebook 1. Run it, and then `%run -i solutions/01-collectives.py`."""

from math import isclose, log2

# %% Exercise 1
# On one stream a send blocks until its receive is posted, and that receive stands behind the next
# rank's own send. Every rank waits for the next, all the way round the ring: a deadlock.
blocking = [[send(X / 4, to=(rank + 1) % 4), recv((rank - 1) % 4)] for rank in range(4)]
try:
    simulator.replay(blocking, ideal(4))  # the ring's first step is enough
except simulator.ScenarioError as error:
    print(error)
    assert "deadlock" in str(error)
else:
    raise AssertionError("the ring should deadlock")


# %% Exercise 2
# An all-gather is the ring's second half: N - 1 steps, each of X/N bytes.
def all_gather(rank, n):
    program, arrived = [], []
    for _ in range(n - 1):
        program.append(send(X / n, to=(rank + 1) % n, stream="sends", after=arrived))
        arrived = recv((rank - 1) % n)
        program.append(arrived)
    return program


for n in (2, 4, 8):
    ours = simulator.replay([all_gather(rank, n) for rank in range(n)], ideal(n)).summary()
    print(f"{n} GPUs: {1e3 * ours['step_time_s']:.0f} ms")
    assert isclose(ours["step_time_s"], (n - 1) / n * X / B)
    assert isclose(ours["step_time_s"], simulator.collective("all_gather", X, ideal(n)).time_s)


# %% Exercise 3
# In a full tree of depth d, a parent takes two whole buffers over its one link, which costs 2X/B a
# level on the way up and as much on the way down. So T = 4d X/B, which grows as log N, while the
# ring stays under 2X/B. The tree loses because only one level's links work at a time, and each
# carries whole buffers. Its few steps pay off only where there is latency, and `ideal` has none.
def tree(rank, n):
    children = [child for child in (2 * rank + 1, 2 * rank + 2) if child < n]
    parent = [send(X, to=(rank - 1) // 2), recv((rank - 1) // 2)] if rank else []
    return [*map(recv, children), *parent, *(send(X, to=child) for child in children)]


for n in (3, 7, 15):
    ours = simulator.replay([tree(rank, n) for rank in range(n)], ideal(n)).summary()
    print(f"{n} GPUs: {1e3 * ours['step_time_s']:.0f} ms")
    assert isclose(ours["step_time_s"], 4 * (log2(n + 1) - 1) * X / B)

# %% Exercise 4
# A tree wins while latency matters. Large messages go to an algorithm that makes better use of the
# links: a ring, or one that adds in the switches. A ring's latency grows with N and a tree's with
# log N, so on fewer GPUs the tree gives way sooner: after 1 MB on 16, and after 100 MB on 256.
for gpus, last in ((256, 8), (16, 6)):
    cluster = h100s | {"gpus": gpus}
    best = {k: simulator.collective("all_reduce", 10.0**k, cluster).algorithm for k in range(3, 11)}
    print(f"{gpus} GPUs, by the power of ten of the bytes: {best}")
    assert [k for k in best if best[k].startswith("tree")] == [*range(3, last + 1)]
