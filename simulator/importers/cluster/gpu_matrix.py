"""The matrix that `nvidia-smi topo -m` prints: how a node's GPUs and NICs are joined."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from simulator.errors import escaped, refuse_file

# How far apart two devices are on PCIe. Older drivers write SOC for SYS.
DISTANCES = {"PIX": 0, "PXB": 1, "PHB": 2, "NODE": 3, "SYS": 4, "SOC": 4}
MOST_NVLINKS = 18  # that any GPU has
_HEADING = re.compile(r"GPU0\s+(?!X\s)(?!X$)\S")
_NVLINKS = re.compile(r"NV([1-9][0-9]?)")
_NIC_LEGEND = re.compile(r"(NIC\d+): *(\S+)")
_FIX = "paste the whole output of nvidia-smi topo -m, without wrapping its lines"


@dataclass(frozen=True)
class GpuMatrix:
    """One node's connections."""

    nvlinks: Sequence[Sequence[int]]  # between each two GPUs
    nics: Mapping[str, Sequence[int]]  # each NIC's distance from each GPU

    @property
    def gpus(self) -> int:
        return len(self.nvlinks)

    def is_switched(self, most: int = MOST_NVLINKS) -> bool:
        """Whether each cell counts all of a GPU's links, which has at most `most` of them.

        Behind an NVSwitch, every peer is reached over the same links, so a row's sum is too large.
        """
        joined = all(row.count(0) == 1 for row in self.nvlinks)
        return joined and self.gpus > 2 and max(map(sum, self.nvlinks)) > most

    def links_of_gpus(self, most: int = MOST_NVLINKS) -> list[int]:
        """The number of NVLinks that each GPU has in use."""
        switched = self.is_switched(most)
        return [max(row) if switched else sum(row) for row in self.nvlinks]

    def compute_nics(self) -> list[str]:
        """The NICs that GPUs would choose. Those far from every GPU serve storage or management."""
        near = max(DISTANCES["PXB"], min(map(min, self.nics.values()), default=0))
        close = [nic for nic, distances in self.nics.items() if min(distances) <= near]
        chosen = set(self.nearest(close)) if close else set()
        return [nic for nic in close if nic in chosen]

    def nearest(self, nics: Sequence[str]) -> list[str]:
        """Each GPU's nearest of these NICs. GPUs take turns among those that are equally near."""
        users: Counter[str] = Counter()
        chosen = {}
        for gpu in sorted(range(self.gpus), key=lambda g: min(self.nics[n][g] for n in nics)):
            chosen[gpu] = min(nics, key=lambda nic: (self.nics[nic][gpu], users[nic]))
            users[chosen[gpu]] += 1
        return [chosen[gpu] for gpu in range(self.gpus)]


def is_gpu_matrix(text: str) -> bool:
    """Tell whether a text has a line that begins with the first GPU."""
    return any(line.split()[:1] == ["GPU0"] for line in _lines(text))


def read_matrix(text: str, name: str) -> GpuMatrix:
    """Read the matrix, whatever has become of its tabs."""
    lines = _lines(text)
    starts = [number for number, line in enumerate(lines) if _HEADING.match(line)]
    if len(starts) != 1:
        cause = f"has {len(starts)} matrices" if starts else "lacks the heading of the matrix"
        raise refuse_file(name, cause, "give the whole output of nvidia-smi topo -m on one node")
    devices = re.split(r"\s(?:CPU|NUMA)\s+Affinity|\sGPU\s+NUMA", lines[starts[0]])[0].split()
    rows: dict[str, list[str]] = {}
    for number, line in enumerate(lines[starts[0] + 1 :], starts[0] + 2):
        device, *cells = line.split() or [""]
        if device in devices and device not in rows:
            rows[device] = cells = cells[: len(devices)]
            known = [cell in DISTANCES or bool(_NVLINKS.fullmatch(cell)) for cell in cells]
            if known != [other != device for other in devices]:
                cause = f"the row of {device} does not have a connection for each other device"
                raise refuse_file(f"{name}:{number}", cause, _FIX)
    if missing := [device for device in devices if device not in rows]:
        raise refuse_file(name, f"the matrix has no row for {missing[0]}", _FIX)
    gpus = [place for place, device in enumerate(devices) if re.fullmatch(r"GPU\d+", device)]
    for a in gpus:
        for b in gpus:
            if rows[devices[a]][b] != rows[devices[b]][a]:
                cause = f"the rows of {devices[a]} and {devices[b]} disagree on their connection"
                raise refuse_file(name, cause, _FIX)
    legend = {found[1]: found[2] for line in lines if (found := _NIC_LEGEND.fullmatch(line))}
    return GpuMatrix(
        [[_links(rows[devices[a]][b]) for b in gpus] for a in gpus],
        {
            escaped(legend.get(device, device)): [DISTANCES.get(rows[device][g], 0) for g in gpus]
            for place, device in enumerate(devices)
            if place not in gpus
        },
    )


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n")]


def _links(cell: str) -> int:
    return int(found[1]) if (found := _NVLINKS.fullmatch(cell)) else 0
