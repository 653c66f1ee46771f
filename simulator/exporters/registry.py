"""The frameworks whose launches can be written. Each has an importer of the same name."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from schedules.stack import Framework
from simulator.exporters import deepspeed, torchtitan
from simulator.exporters.megatron import script as megatron
from simulator.exporters.written import Written
from simulator.scenario.resolve.setup import Setup


class Exporter(NamedTuple):
    """`write` takes a job under this framework, and the context that its file must carry."""

    write: Callable[[Setup, dict[str, Any]], Written]
    file_name: str  # under which `plan --out` saves it


EXPORTERS: Mapping[str, Exporter] = {
    "torchtitan": Exporter(torchtitan.write, "torchtitan.sh"),
    "megatron": Exporter(megatron.write, "launch.sh"),
    "deepspeed": Exporter(deepspeed.write, "ds_config.json"),
}


def exporter_of(stack: Framework) -> str | None:
    """The one of `EXPORTERS` that launches this stack as it is, if any does."""
    if stack.borrows:  # only DeepSpeed's config leaves the layers to the training script
        return "deepspeed" if stack.sharding.name == "deepspeed" else None
    return stack.name if stack.name in EXPORTERS else None
