"""The host memory of each GPU's usual server.

The servers are NVIDIA's DGX, a GB200 compute tray, Google Cloud's TPU hosts, and for PCIe cards
AWS's g5.48xlarge.
"""

from math import inf

from topologies.hardware.gpus import Gpu
from topologies.hardware.presets import OWN_LINKS

_GIB = 2**30
_DGX_BYTES = 2048 * _GIB  # from the A100 with 80 GB to the B300, and AMD's servers too
_PCIE_BYTES = 768 * _GIB
_HOST_BYTES = {
    "v100": 512 * _GIB,
    "a100-40gb": 1024 * _GIB,
    **dict.fromkeys(("gb200", "gb300"), 960e9),
    "gh200": 480e9,
    "tpu-v4": 407e9,
    "tpu-v5e": 384e9,
    "tpu-v5p": 448e9,
    "tpu-v6e": 1440e9,
    "tpu-v7": 960e9,
    "ideal": inf,
}


def is_card(gpu: Gpu) -> bool:
    """Whether the GPU is sold only as a PCIe card."""
    return gpu.name in OWN_LINKS and OWN_LINKS[gpu.name].wiring == "pcie"


def usual_host_bytes(gpu: Gpu, on_pcie: bool) -> float:
    """The host memory of a node with these GPUs. PCIe cards come in a smaller server."""
    return _HOST_BYTES.get(gpu.name, _PCIE_BYTES if on_pcie else _DGX_BYTES)
