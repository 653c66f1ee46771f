"""The description of a cluster."""

from dataclasses import dataclass
from math import inf, prod

from topologies.hardware.gpus import Gpu


@dataclass(frozen=True)
class Cable:
    """One kind of link. `bandwidth` is the line rate in bytes/s, per direction."""

    bandwidth: float
    latency_s: float = 0.0
    efficiency: float = 1.0  # payload over line rate


@dataclass(frozen=True)
class Fabric:
    """The network that joins the nodes."""

    kind: str = "rail"
    oversubscription: tuple[float, ...] = ()  # by tier, ending with the top one
    nodes_per_leaf: int | None = None
    nodes_per_pod: int | None = None  # or in a group of a dragonfly
    switch_ports: int = 64
    planes: int = 1  # copies of the fabric, over which each NIC's rate is split
    shape: tuple[int, ...] = ()  # of one pod of a torus
    largest_pod: tuple[int, ...] = ()  # where the chip's own links set a limit
    wraps_at: int = 1  # a torus closes its rings only at multiples of this length


@dataclass(frozen=True)
class Sites:
    """Equal sites, with one link between each two."""

    count: int = 1
    link: Cable = Cable(inf)
    flow_limit: float = inf  # the most that one flow gets on such a link, in bytes/s


@dataclass(frozen=True)
class Cluster:
    """Identical nodes on a fabric."""

    gpu: Gpu
    scale_up: Cable  # all of one GPU's links to its neighbours together
    nic: Cable
    host_link: Cable
    gpus: int = 8
    gpus_per_node: int = 8
    nics_per_node: int = 8
    wiring: str = "switch"  # of a node's GPUs; see `servers.WIRINGS`
    gpus_per_domain: int | None = None  # under one scale-up switch, where that is more than a node
    fabric: Fabric = Fabric()  # of each site
    sites: Sites = Sites()

    @property
    def nodes(self) -> int:
        return -(-self.gpus // self.gpus_per_node)

    @property
    def site_gpus(self) -> int:
        return self.gpus // self.sites.count

    @property
    def has_several_pods(self) -> bool:
        """Whether a torus is joined to others, at its own site or at another."""
        return self.gpus > prod(self.fabric.shape) or self.sites.count > 1
