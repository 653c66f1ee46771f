"""The lesson on hashed routing, whose flows collide on a fabric that has room for them all."""

from simulator.outcome.described import DescribedOutcome
from simulator.playground.controls import Check, Control, Lesson, each
from simulator.playground.lessons.common import DATA_PARALLEL, EXPOSED, Values, ms, same
from simulator.scenario.read.source import Overrides, load

_SENT_MB = 2 * 7 / 8 * 400  # by each GPU to the next in the ring


def _only_hashed_flows_are_split(keys: Overrides) -> Overrides:
    is_hashed = keys["cluster.fabric.routing"] == "ecmp"
    return {} if is_hashed else {"cluster.fabric.queue_pairs": 1}


def _explain(values: Values, outcome: DescribedOutcome) -> Check:
    textbook_ms, exposed_ms = _SENT_MB / 25, 1000 * outcome.mean_breakdown_s["dp"]
    formula = (
        f"All-reduce = 2(n − 1)/n × size ÷ rate = 2 × 7/8 × 400 MB ÷ 25 GB/s = {ms(textbook_ms)}"
    )
    if values["ring"] == "Leaf by leaf":
        why = "Only one GPU of each leaf sends to the other leaf, so nothing can collide."
    elif values["routing"] == "Sprayed":
        why = "Each flow is spread over all 4 spines, so no cable carries more than a NIC does."
    else:
        pairs = int(values["pairs"])
        load_ = outcome.links.bytes_by_axis.sum(axis=1).max() / 1e6 / _SENT_MB
        why = (
            f"The hash sends {load_ * pairs:.0f} of a leaf's {4 * pairs} flows to one of 4 spines, "
            f"{load_:.3g}× its share. The ring waits for that cable."
        )
    return Check(formula, ms(exposed_ms), same(exposed_ms, textbook_ms), why)


HASHING = Lesson(
    "hashing",
    "Hashed routing",
    "One all-reduce round n = 8 ideal GPUs, under 2 leaves that 4 spines join at full bandwidth",
    "A hash picks each flow's spine, so flows collide while other cables idle. More flows even out "
    f"the luck on average, and spraying packets removes it. {EXPOSED}",
    load(
        DATA_PARALLEL,
        {
            "cluster.gpus": 8,
            "cluster.fabric": {"kind": "fat-tree", "switch_ports": 8},
            "batch.global": 8,
            "parallel.bucket_size": "400MB",
        },
    ),
    (
        Control(
            "pairs", "Flows from each GPU", each("cluster.fabric.queue_pairs", [1, 2, 4, 16]), "1"
        ),
        Control("seed", "Seed of the hash", each("seed", range(6)), "0"),
        Control(
            "routing",
            "Routing",
            {
                "Hashed": {"cluster.fabric.routing": "ecmp"},
                "Sprayed": {"cluster.fabric.routing": "adaptive"},
            },
            "Hashed",
            is_slider=False,
        ),
        Control(
            "ring",
            "The ring goes",
            {"To and fro": {"placement.nodes": [0, 4, 1, 5, 2, 6, 3, 7]}, "Leaf by leaf": {}},
            "To and fro",
            is_slider=False,
        ),
    ),
    focus="dp",
    follows=_only_hashed_flows_are_split,
    explain=_explain,
)
