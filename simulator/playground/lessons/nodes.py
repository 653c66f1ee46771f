"""The lessons on traffic that may outgrow a node: tensor and expert parallelism on H100s.

Each job is one group, so that no data-parallel traffic of its layers blurs the comparison.
"""

from simulator.outcome.described import DescribedOutcome
from simulator.playground.controls import Check, Control, Lesson, each
from simulator.playground.lessons.common import (
    EXPOSED,
    Values,
    ms,
    network,
    number,
    replayed,
    switch,
)
from simulator.scenario.read.source import Overrides, load

_H100S = {"preset": "dgx-h100", "fabric": "fat-tree"}
_NVLINK_GB_S = 450
_NVLINK_COSTS = "after headers, latency and the copy of a GPU's own share"


def _no_overlap_without_traffic(keys: Overrides) -> Overrides:
    """A degree of 1 sends nothing, so the overlap would only draw a warning."""
    return {"training.overlap.tp": False} if keys["parallel.tp"] == 1 else {}


def _traffic_ms(outcome: DescribedOutcome, axis: str) -> float:
    return 1000 * outcome.mean_overlap_s[axis]["traffic_s"]


def _explain_tensor(values: Values, outcome: DescribedOutcome) -> Check:
    tp, node = int(values["tp"]), int(values["node"])
    rate = node * number(values["network"]) if tp > node else _NVLINK_GB_S
    size_mb = tp * 8192 * 12288 * 2 / 1e6
    # The layer has ten all-gathers and reduce-scatters, and the embedding and the head have five.
    sent_mb, traffic_ms = 15 * (tp - 1) / tp * size_mb, _traffic_ms(outcome, "tp")
    formula = (
        f"Traffic = 15 collectives × {tp - 1}/{tp} × {size_mb:,.0f} MB ÷ {rate:g} GB/s "
        f"= {ms(sent_mb / rate)}"
    )
    simulated = f"{ms(traffic_ms)} in all"
    if tp == 1:
        return Check(formula, simulated, True, "One GPU holds the whole layer, and sends nothing.")
    delivered = f"{sent_mb / traffic_ms:.0f} of {rate:g} GB/s"
    why = f"NVLink delivers {delivered}, {_NVLINK_COSTS}."
    if tp > node:
        inside_ms = _traffic_ms(replayed(TENSOR, {**values, "node": "16"}), "tp")
        why = f"After overheads, a node's {node} NICs deliver {delivered}" + (
            f", and take {traffic_ms / inside_ms:.1f}× as long as NVLink."
            if traffic_ms > inside_ms
            else f" and NVLink only {sent_mb / inside_ms:.0f}: crossing costs nothing."
        )
    return Check(formula, simulated, False, why)


TENSOR = Lesson(
    "tensor",
    "Tensor parallel",
    "A layer of GPT-3 175B on one group of H100s, with a sequence for each GPU at every degree",
    "Within a node, the collectives run on NVLink. A larger group crosses the network, and its "
    f"traffic jumps unless a node's NICs together match NVLink. {EXPOSED}",
    load(
        {
            "model": {"preset": "gpt3-175b", "layers": 1, "vocab": 8192, "learned_positions": 0},
            "cluster": _H100S,
            "batch": {"seq_len": 8192},
        }
    ),
    (
        Control(
            "tp",
            "Tensor-parallel degree",
            {
                str(n): {"parallel.tp": n, "cluster.gpus": n, "batch.micro": n, "batch.global": n}
                for n in (1, 2, 4, 8, 16)
            },
            "16",
        ),
        Control("node", "GPUs in a node", each("cluster.gpus_per_node", [4, 8, 16]), "8"),
        network([12.5, 25, 50], "12.5 GB/s"),
        switch("overlap", "Overlap with the GEMMs", "training.overlap.tp", "Off"),
    ),
    focus="tp",
    follows=_no_overlap_without_traffic,
    explain=_explain_tensor,
)


def _explain_all_to_alls(values: Values, outcome: DescribedOutcome) -> Check:
    ep, size_mb = int(values["ep"]), 8192 * 8 * 4096 * 2 / 1e6  # each token goes to 8 experts
    away, rate = (8, number(values["network"])) if ep > 8 else (ep - 1, _NVLINK_GB_S)
    sent_mb, exposed_ms = 16 * away / ep * size_mb, 1000 * outcome.mean_breakdown_s["ep"]
    formula = (
        f"Exposed = 16 all-to-alls × {away}/{ep} × {size_mb:.0f} MB ÷ {rate:g} GB/s "
        f"= {ms(sent_mb / rate)}"
    )
    delivers = f"delivers {sent_mb / exposed_ms:.3g} of {rate:g} GB/s"
    why = f"NVLink {delivers}, {_NVLINK_COSTS}."
    if ep > 8:
        why = f"Half the tokens leave the node. A NIC that sends to many peers at once {delivers}."
    return Check(formula, ms(exposed_ms), False, why)


def _explain_experts(values: Values, outcome: DescribedOutcome) -> Check:
    if values["overlap"] == "Off":
        return _explain_all_to_alls(values, outcome)
    apart = replayed(EXPERTS, {**values, "overlap": "Off"})
    before, after = ({k: 1000 * s for k, s in o.mean_breakdown_s.items()} for o in (apart, outcome))
    formula = (
        f"Saving = 3/4 × min({ms(before['ep'])} traffic, {ms(before['compute'])} compute) "
        f"= {ms(3 / 4 * min(before['ep'], before['compute']))}"
    )
    saving_ms = 1000 * (apart.step_time_s - outcome.step_time_s)
    why = (
        f"It hides {ms(before['ep'] - after['ep'])}, but lending 20 of 132 SMs to the "
        f"all-to-alls adds {ms(after['compute'] - before['compute'])} of compute"
        + ("." if saving_ms > 0 else ": a net loss.")
    )
    simulated = ms(saving_ms) if saving_ms > 0 else f"{ms(-saving_ms)} slower"
    return Check(formula, simulated, False, why)


EXPERTS = Lesson(
    "experts",
    "All-to-alls",
    "A layer of Qwen3 235B on H100s, 8 to a node. Overlap pairs 3/4 of its passes",
    "All-to-alls carry tokens to the experts and back. With overlap, another microbatch computes "
    f"meanwhile, but more slowly: that pays between nodes, and not within one. {EXPOSED}",
    load(
        {
            "model": {"preset": "qwen3-235b-a22b", "layers": 1, "vocab": 8192},
            "model.routing.spread": 0,
            "cluster": _H100S,
            "batch": {"seq_len": 8192},
            "parallel": {"zero": 1},
        }
    ),
    (
        switch("overlap", "Overlap two microbatches", "training.overlap.ep", "Off"),
        network([12.5, 25, 50, 100], "50 GB/s"),
        Control(
            "ep",
            "Expert-parallel degree",
            {
                str(n): {"parallel.ep": n, "cluster.gpus": n, "batch.global": 4 * n}
                for n in (4, 8, 16)
            },
            "16",
        ),
    ),
    focus="ep",
    explain=_explain_experts,
)
