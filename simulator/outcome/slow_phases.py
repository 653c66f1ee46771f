"""Why a post-training step takes as long as it does: its longest phase, and generation's tail."""

import numpy as np

from simulator.engine.inputs import NS
from simulator.outcome.described import DescribedOutcome
from simulator.outcome.phases import phase_name
from simulator.outcome.tail import GENERATION
from simulator.units import format_time

_MOST = 0.9  # of the tokens
_SLOW_END = 0.2  # the last tenth of the tokens is worth a mention if it takes this much of the time
_VISIBLE = 0.01


def phase_sentences(outcome: DescribedOutcome) -> list[str]:
    """The phase that dominates, and then the tail. Plain training has neither."""
    if not outcome.phases_s:
        return []
    return [_dominant(outcome), *_tail(outcome)]


def _dominant(outcome: DescribedOutcome) -> str:
    times_s, post = outcome.phases_s, outcome.setup.job.post_training
    if post and post.staleness:
        generator_s = times_s.get(GENERATION, 0)
        trainer_s = sum(times_s.values()) - generator_s - times_s.get("sync", 0)
        return (
            f"The {'generator' if generator_s > trainer_s else 'trainer'} sets the pace: generation"
            f" takes {format_time(generator_s)}, beside the trainer's {format_time(trainer_s)}."
        )
    longest = max(times_s, key=times_s.__getitem__)
    share = times_s[longest] / outcome.step_time_s
    text = f"The longest phase is {phase_name(longest)}, with {share:.0%} of the step."
    return text + " Each pool of GPUs is idle while the other works." * (len(outcome.pools) > 1)


def _tail(outcome: DescribedOutcome) -> list[str]:
    """The last step's tail, both as GPUs that are idle and as batches that are nearly empty."""
    own = [(r.count, w[-1]) for r in outcome.pools[0] if (w := outcome.writings.get(r.rank))]
    if not own:
        return []
    times_ns = np.unique(np.concatenate([each.times_ns for _, each in own]))
    written = sum(count * np.interp(times_ns, each.times_ns, each.tokens) for count, each in own)
    written = np.asarray(written)
    start_ns, whole_ns = times_ns[0], max(int(times_ns[-1] - times_ns[0]), 1)
    slow_end = (times_ns[-1] - np.interp(_MOST * written[-1], written, times_ns)) / whole_ns
    idle = float(
        np.average([w.idle_until_ns - w.done_ns for _, w in own], weights=[n for n, _ in own])
    )
    said = []
    if slow_end >= _SLOW_END:
        said.append(f"The last tenth of the tokens takes {slow_end:.0%} of its time.")
    if idle >= _VISIBLE * whole_ns:
        first_s = (min(each.done_ns for _, each in own) - start_ns) / NS
        said.append(
            f"The first replica is done after {format_time(first_s)} of"
            f" {format_time(whole_ns / NS)}, and replicas idle for {idle / whole_ns:.0%} of"
            " generation, waiting for the longest response."
        )
    return [" ".join(["Generation has a long tail.", *said])] if said else []
