"""The lesson on the long tail of generation in reinforcement learning."""

from statistics import fmean

from schedules.post_training.rollouts import responses_of
from simulator.outcome.described import DescribedOutcome
from simulator.playground.controls import Check, Control, Lesson, each
from simulator.playground.lessons.common import EXPOSED, Values
from simulator.scenario.read.source import Overrides, load
from simulator.views.words import percent


def _half_the_gpus_generate(keys: Overrides) -> Overrides:
    """The placements that say how stale generation may be give it a pool of its own."""
    is_apart = "post_training.staleness" in keys
    return {"post_training.generation.gpus": keys["cluster.gpus"] // 2} if is_apart else {}


def _explain(values: Values, outcome: DescribedOutcome) -> Check:
    lengths, gpus = responses_of(outcome.setup.job), int(values["gpus"])
    mean, longest = fmean(lengths), max(lengths)
    formula = (
        f"Idle = 1 − mean/longest = 1 − {mean:.0f}/{longest:,} = {percent(1 - mean / longest)}"
    )
    writers = gpus if values["placement"] == "Shared GPUs" else gpus // 2
    idle = outcome.mean_tail_s * gpus / writers / outcome.phases_s["generation"]
    why = (
        f"The formula gives each response a GPU. Here {writers} GPUs write "
        f"{len(lengths) // writers} each, and idle only after their longest."
    )
    return Check(formula, f"{percent(idle)} of generation", False, why)


TAIL = Lesson(
    "tail",
    "RL's tail",
    "GRPO on 2 layers of Llama 3 70B, with 64 log-normal responses of 500 tokens on average",
    "Generation lasts until the longest response ends. Raise the cap: the mean length stays, but "
    f"generation grows. Twice the GPUs come nowhere near halving it. {EXPOSED}",
    load(
        {
            "model": {"preset": "llama3.1-70b", "layers": 2, "vocab": 8192},
            "cluster": {"preset": "dgx-h100"},
            "batch": {"global": 64, "micro": 4},
            "post_training": {"method": "grpo", "prompt_len": 1000, "responses": {"mean": 500}},
        }
    ),
    (
        Control(
            "cap",
            "Cap on a response, in tokens",
            {f"{n:,}": {"batch.seq_len": 1000 + n} for n in (600, 1000, 1500, 2000, 2500)},
            "2,000",
        ),
        Control("gpus", "GPUs", each("cluster.gpus", [4, 8, 16]), "4"),
        Control(
            "placement",
            "Generate on",
            {
                "Shared GPUs": {},
                "Half of them": {"post_training.staleness": 0},
                "Half, a step ahead": {"post_training.staleness": 1},
            },
            "Shared GPUs",
            is_slider=False,
        ),
    ),
    focus="tail",
    follows=_half_the_gpus_generate,
    explain=_explain,
)
