"""The lesson on one slow GPU or link."""

from simulator.outcome.described import DescribedOutcome
from simulator.playground.controls import Check, Control, Lesson
from simulator.playground.lessons.common import DATA_PARALLEL, EXPOSED, Values, ms, number, same
from simulator.scenario.read.source import load


def _explain(values: Values, outcome: DescribedOutcome) -> Check:
    slowdown, speed = number(values["gpu"], 1), number(values["link"]) / 100
    if values["layout"] == "Pipeline":
        transfer, transfer_ms, every_ms = "send", 1 / speed, 2 * slowdown
        # A microbatch is sent three times each way, and four of those sends use GPU 2's link.
        textbook_ms = (8 * slowdown + 3) * 6 + 2 + 4 * transfer_ms
        formula = f"(8 microbatches × {slowdown:g} + 3) × 6 ms + {ms(2 + 4 * transfer_ms)} of sends"
    else:
        transfer, transfer_ms, every_ms = "all-reduce", 3 / speed, 4 * slowdown
        textbook_ms = slowdown * 48 + transfer_ms
        formula = f"{slowdown:g} × 48 ms of compute + {ms(transfer_ms)} for the last all-reduce"
    step_ms = 1000 * outcome.step_time_s
    agrees = same(step_ms, textbook_ms)
    why = (
        f"GPU 2's link takes {ms(transfer_ms)} for each {transfer}, and one is ready every "
        f"{ms(every_ms)}, so {'it keeps up' if agrees else 'they queue'}."
    )
    return Check(f"Step = {formula} = {ms(textbook_ms)}", ms(step_ms), agrees, why)


FAULTS = Lesson(
    "faults",
    "Slow link or GPU",
    "A small model on 4 ideal GPUs",
    "One slow GPU holds up all four. A slow link costs little while its traffic hides behind "
    f"compute, and then it sets the pace. {EXPOSED}",
    load(DATA_PARALLEL),
    (
        Control(
            "gpu",
            "Slowdown of GPU 1",
            {"None": {}}
            | {
                f"{times}×": {"faults": [{"kind": "straggler", "rank": 1, "slowdown": times}]}
                for times in (1.25, 1.5, 2, 3)
            },
            "1.5×",
        ),
        Control(
            "link",
            "Speed of GPU 2's link",
            {"100%": {}}
            | {
                share: {"faults": [{"kind": "slow_link", "nic": 2, "bandwidth": share}]}
                for share in ("75%", "50%", "25%", "10%")
            },
            "100%",
        ),
        Control(
            "layout",
            "Layout",
            {
                "Data-parallel": {},
                "Pipeline": {
                    "parallel.pp": 4,
                    "parallel.schedule": "gpipe",  # 1F1B's round trips would hide no send
                    "batch.global": 8,
                    "model.layers": 4,
                    "model.profile.output": "25MB",
                },
            },
            "Data-parallel",
            is_slider=False,
        ),
    ),
    explain=_explain,
)
