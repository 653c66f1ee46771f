"""Record what Holistic Trace Analysis reads in our traces, in hta-figures.jsonl beside this file.

Run it with a Python that has `HolisticTraceAnalysis`, and name the command that writes the traces:
`python tests/data/record_hta.py .venv/bin/clustersim`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from hta.trace_analysis import TraceAnalysis

# Given times on ideal hardware, so that no fitted constant moves the figures.
LAYER = {"forward": "2ms", "backward_input": "2.1ms", "backward_weight": "1.7003ms"}
LAYER |= {"parameters": "25M", "output": "17MB"}
BASE = {
    "model": {"layers": 8, "profile": LAYER},
    "cluster": {"preset": "ideal", "gpus": 4, "nic_bandwidth": "23GB/s"},
    "batch.global": 4,
    "training": {"framework": "textbook"},
}
CASES = {
    "ddp": {},
    "ddp without overlap": {"training.overlap.dp": False},
    "fsdp": {"parallel.zero": 3},
    "fsdp with a straggler": {
        "parallel.zero": 3,
        "faults": [{"kind": "straggler", "rank": 1, "slowdown": 1.3}],
    },
    "1f1b": {"parallel.pp": 4},
    "dualpipe-v": {"parallel.pp": 4, "parallel.schedule": "dualpipe-v", "batch.global": 8},
}


def figures(command, scenario):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job.json").write_text(json.dumps(scenario))
        run = [command, "run", folder / "job.json", "--out", folder]
        subprocess.run(run, check=True, capture_output=True)
        analysis = TraceAnalysis(trace_dir=str(folder / "traces"))
        overlap = analysis.get_comm_comp_overlap(visualize=False).sort_values("rank")
        times = analysis.get_temporal_breakdown(visualize=False).sort_values("rank")
    return {
        "ranks": overlap["rank"].tolist(),
        "overlap_percent": overlap["comp_comm_overlap_pctg"].tolist(),
        "compute_us": times["compute_time(us)"].tolist(),
    }


if __name__ == "__main__":
    rows = [
        {"name": name, "scenario": BASE | keys, **figures(sys.argv[1], BASE | keys)}
        for name, keys in CASES.items()
    ]
    text = "".join(json.dumps(row) + "\n" for row in rows)
    Path(__file__).with_name("hta-figures.jsonl").write_text(text)
