"""The cables in the output of `ibnetdiscover`, in its usual form or as the ports report of `-p`."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from simulator.errors import escaped, refuse_file
from simulator.importers.cluster.fabric import Findings

# The data rate of one lane in Gb/s, after line coding, from the InfiniBand specification.
LANE_GBPS = {
    "SDR": 2, "DDR": 4, "QDR": 8, "FDR10": 10, "FDR": 14.0625 * 64 / 66,
    "EDR": 25, "HDR": 50, "NDR": 100, "XDR": 200,
}  # fmt: skip

_KINDS = {"S": "switch", "H": "adapter", "C": "adapter", "R": "router"}  # by first letter
_NODE = r'"(?P<kind>[SHR])-(?P<guid>[0-9a-fA-F]+)"'
_HEADER = re.compile(rf'(?:Switch|Ca|Rt)\s+\d+\s+{_NODE}(?:[^"]*"(?P<name>.*)")?')
_PORT = re.compile(
    rf'\[(?P<own>\d{{1,4}})\][^"]*{_NODE}\[(?P<port>\d{{1,4}})\](?:[^"]*"(?P<name>.*)")?(?P<rest>.*)'
)
_SPEED = re.compile(r"\b(\d{1,2})x ?(\S+)")
_END = r"(SW|CA|RT)\s+\d+\s+(\d{1,4})\s+0x([0-9a-fA-F]+)"
_REPORT_START = re.compile(_END)
_REPORT = re.compile(rf"{_END}\s+(\S+)\s+(\S+)\s+-\s+{_END}\s+\(\s*'(.*?)' - '(.*)'\s*\)")
_UNCABLED = re.compile(rf"{_END}\s+\S+\s+\S+\s+'.*'")


class End(NamedTuple):
    """One end of a cable."""

    guid: str
    port: int
    kind: str  # switch, adapter or router
    description: str


class Link(NamedTuple):
    """One cable. If only one of its ends is a switch, that end is `b`."""

    a: End
    b: End
    speed: str  # as in 4xNDR

    @property
    def bandwidth(self) -> float:
        """The data rate in bytes/s, or 0 if the speed is not known."""
        lanes, _, name = self.speed.partition("x")
        return int(lanes) * LANE_GBPS.get(name, 0) * 1e9 / 8 if lanes.isdecimal() else 0.0


def is_ibnetdiscover(text: str) -> bool:
    """Tell whether a text holds either form of the output."""
    lines = map(str.strip, text.split("\n"))
    return any(_HEADER.match(line) or _REPORT_START.match(line) for line in lines)


def read_links(text: str, name: str, findings: Findings) -> list[Link]:
    """Return each cable once, although the output lists it from both ends."""
    links: dict[frozenset[tuple[str, int]], Link] = {}
    peers: dict[tuple[str, int], tuple[str, int]] = {}
    both_ways: Counter[frozenset[tuple[str, int]]] = Counter()
    for where, link in _listed(text, name):
        a, b = link.a[:2], link.b[:2]
        if peers.setdefault(a, b) != b or peers.setdefault(b, a) != a:
            fix = "give the output of one run of ibnetdiscover"
            raise refuse_file(where, "an earlier line cables one of these ports to another", fix)
        both_ways[key := frozenset((a, b))] += 1
        if key not in links or not links[key].bandwidth:
            links[key] = Link(link.b, link.a, link.speed) if link.a.kind == "switch" else link
    speeds = Counter(link.speed for link in links.values() if link.bandwidth)
    if not speeds:
        fix = "give the whole output, with the names and speeds that follow each #"
        raise refuse_file(name, "lists no cable with a known speed, such as 4xNDR", fix)
    if once := sum(count == 1 for count in both_ways.values()):
        findings.warnings.append(
            f"Cables listed from one end only: {once:,} of {len(links):,}. The file was cut short"
            " or edited, so others may be missing."
        )
    usual = speeds.most_common(1)[0][0]
    if unknown := len(links) - speeds.total():
        findings.assumed.append(f"Cables of no known speed ({unknown:,}) run at {usual}.")
    return [link if link.bandwidth else link._replace(speed=usual) for link in links.values()]


def _listed(text: str, name: str) -> Iterator[tuple[str, Link]]:
    """Each line that lists a cable, with its place. Headings and a shell's prompts are passed."""
    node = None
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        where = f"{name}:{number}"
        if found := _HEADER.match(line):
            node = _end(found["kind"], "0", found["guid"], found["name"])
        elif node and (found := _PORT.match(line)):
            peer = _end(found["kind"], found["port"], found["guid"], found["name"])
            speed = "x".join(rate.groups()) if (rate := _SPEED.search(found["rest"])) else ""
            yield where, Link(node._replace(port=int(found["own"])), peer, speed)
        elif found := _REPORT.match(line):
            a, b = _end(*found.group(1, 2, 3, 9)), _end(*found.group(6, 7, 8, 10))
            yield where, Link(a, b, found[4][:3] + found[5])
        elif re.match(r"\[\d+\]|(Switch|Ca|Rt|SW|CA|RT)\s+\d", line) and not _UNCABLED.match(line):
            fix = "save the output again, whole and without wrapping its lines"
            raise refuse_file(where, "is not a whole line of ibnetdiscover's output", fix)


def _end(kind: str, port: str, guid: str, description: str | None) -> End:
    words = " ".join((description or "").split())
    return End(guid.lower().zfill(16), int(port), _KINDS[kind[0]], escaped(words))
