"""A recorded collective's kind, size and group."""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from schedules.ops import AXES
from simulator.errors import ScenarioError
from simulator.measured.recordings.recording import Collective, Group
from simulator.measured.traces import labels
from simulator.measured.traces.file import refusal
from topologies.collectives.plans import KINDS

# A gather and a scatter move as much through their root as these do through each rank.
_ALIKE = {"gather": "all_gather", "scatter": "reduce_scatter", "barrier": "all_reduce"}
_PAIRED = ("send", "recv", "send_recv")


class Groups:
    """Makes the collectives of one file. A group's first collective settles its axis."""

    def __init__(self, file: str, gpus: int, distributed: Mapping[str, Any]) -> None:
        self._file, self._gpus = file, gpus
        configs = distributed.get("pg_config")
        listed = [x for x in configs if isinstance(x, dict)] if isinstance(configs, list) else []
        self._described = {str(x.get("pg_name")): str(x.get("pg_desc")) for x in listed}
        self._members = {str(x.get("pg_name")): str(x.get("ranks", "")) for x in listed}
        self._known: dict[tuple[str, int, int], Group] = {}

    def of_standin(self, said: Mapping[str, Any], on_main: bool) -> Collective | None:
        """The collective under one of the stand-in's marks. A group of one has none."""
        place = said["group"], said["ranks"], said["stride"]
        words = f"{said.get('description', '')} {self._described.get(said['group'], '')}"
        axis = labels.described_axis(words)
        if place not in self._known and len(_strides(self._members.get(said["group"], ""))) > 1:
            raise self._irregular(said["group"])
        return self._made(said["kind"], said["bytes"], place, axis, on_main)

    def of_kernel(self, label: labels.Label, on_main: bool) -> Collective | None:
        """The collective of one of NCCL's kernels. A group of one has none."""
        each = label.collective
        assert each
        name, spelled = each.group
        strides, size = _strides(spelled), each.group_size or self._gpus
        if len(strides) > 1 and each.kind not in _PAIRED:
            raise self._irregular(name)
        if each.size_bytes is None and size > 1 and each.kind not in _PAIRED:
            cause = f"does not give the size of its collective {label.name[:60]}"
            fix = "profile NCCL under PyTorch 2.3 or later, or use `clustersim record`"
            raise refusal(self._file, cause, fix)
        is_named = each.axis != "dp" or label.name.endswith("_dp")
        axis = each.axis if is_named else labels.described_axis(self._described.get(name, ""))
        return self._made(
            each.kind, each.size_bytes or 0, (name, size, min(strides)), axis, on_main
        )

    def _made(
        self, kind: str, size_bytes: float, place: tuple[str, int, int], axis: str, on_main: bool
    ) -> Collective | None:
        name, size, stride = place
        if kind in _PAIRED:
            cause = "has sends and receives, as a pipeline or ring attention has, and one rank"
            fix = "describe the job with model, batch and parallel, or record it without them"
            raise refusal(self._file, f"{cause} does not say what its peers do meanwhile", fix)
        if size == 1:
            return None
        if (kind := _ALIKE.get(kind, kind)) not in KINDS:
            fix = f"the kinds that can be replayed are {', '.join(KINDS[:-1])}"
            raise refusal(self._file, f"has a collective of an unknown kind, {kind[:40]}", fix)
        if size < 1 or stride < 1 or self._gpus % (size * stride):
            raise self._irregular(name)
        if axis not in AXES:
            is_inner = on_main and stride == 1 and size < self._gpus
            axis = "ep" if kind == "all_to_all" else "tp" if is_inner else "dp"
        group = self._known.setdefault(place, Group(*place, axis))
        return Collective(kind, size_bytes, group)

    def _irregular(self, name: str) -> ScenarioError:
        cause = f"has a group ({name[:40]}) that does not divide its {self._gpus:,} ranks evenly"
        return refusal(self._file, cause, "other ranks' groups are unknown, so describe the job")


def _strides(spelled: str) -> set[int]:
    """The steps between a list's ranks, up to where it is cut short."""
    ranks = map(int, re.findall(r"\d{1,9}", spelled.partition("...")[0]))
    return {b - a for a, b in pairwise(ranks)} or {1}
