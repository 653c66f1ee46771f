"""Record when SimGrid ends seeded random flows, in simgrid-flows.jsonl beside this file.

Run it with a Python that has SimGrid: on Debian, `apt-get install python3-simgrid`, and then
`/usr/bin/python3 tests/data/record_simgrid.py`. SimGrid runs one simulation a process.
"""

import json
import subprocess
import sys
from pathlib import Path
from random import Random

CASES = 24
OPTIONS = [
    "--cfg=network/model:CM02",
    "--cfg=network/TCP-gamma:0",
    "--cfg=network/crosstraffic:0",
    "--cfg=surf/precision:1e-15",
    "--log=root.thresh:error",
]


def draw(seed):
    """A random tree, so that every flow has one route. Its first nodes are switches.

    A cable is (node, parent, MB/s up, MB/s down); a flow is (source, target, MB, start in ms).
    """
    random = Random(seed)
    switches, hosts = random.randint(1, 6), random.randint(3, 10)
    cables = [
        [node, random.randrange(min(node, switches)), *random.choices(range(100, 4000), k=2)]
        for node in range(1, switches + hosts)
    ]
    flows = [
        [
            *random.sample(range(switches, switches + hosts), 2),
            random.randint(100, 5000),
            random.choice([0, random.randint(0, 4000)]),
        ]
        for _ in range(random.randint(4, 30))
    ]
    return {"switches": switches, "cables": cables, "flows": flows}


def route(case, source, target):
    parent = {node: above for node, above, _, _ in case["cables"]}
    up, down = [], []
    while source != target:  # a parent's number is lower than its child's
        if source > target:
            up.append(f"{source} up")
            source = parent[source]
        else:
            down.insert(0, f"{target} down")
            target = parent[target]
    return up + down


def simulate(case):
    import simgrid

    engine = simgrid.Engine(["record", *OPTIONS])
    zone = simgrid.NetZone.create_full_zone("all")
    hosts = {node: zone.create_host(str(node), 1e9).seal() for node, *_ in case["cables"]}
    links = {
        f"{node} {way}": zone.create_link(f"{node} {way}", rate * 1e6).set_latency(0).seal()
        for node, _, *rates in case["cables"]
        for way, rate in zip(("up", "down"), rates)
    }
    for a, b in {(a, b) for a, b, _, _ in case["flows"]}:
        hops = [simgrid.LinkInRoute(links[name]) for name in route(case, a, b)]
        zone.add_route(hosts[a].netpoint, hosts[b].netpoint, None, None, hops, False)
    zone.seal()
    ends_s = [None] * len(case["flows"])

    def flow(number, source, target, megabytes, start_ms):
        simgrid.this_actor.sleep_for(start_ms / 1000)
        simgrid.Comm.sendto(hosts[source], hosts[target], megabytes * 10**6)
        ends_s[number] = float(f"{simgrid.Engine.clock:.11g}")

    for number, each in enumerate(case["flows"]):
        simgrid.Actor.create(str(number), hosts[each[0]], flow, number, *each)
    engine.run()
    return ends_s


if __name__ == "__main__":
    if sys.argv[1:]:
        case = draw(int(sys.argv[1]))
        print(json.dumps(case | {"ends_s": simulate(case)}, separators=(",", ":")), flush=True)
    else:
        commands = ([sys.executable, __file__, str(seed)] for seed in range(CASES))
        lines = [subprocess.check_output(command, text=True) for command in commands]
        Path(__file__).with_name("simgrid-flows.jsonl").write_text("".join(lines))
