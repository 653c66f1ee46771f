"""Adds to recorded-collectives.jsonl. Needs a Python with PyTorch, and no GPU.

    python tests/data/record_collectives.py PYTHON_WITH_TORCH [JOB...]

Each job trains twice: on four real Gloo processes, where PyTorch's dispatcher tells of each
collective, and under `clustersim record`. Both sides list the last step's.
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
GPUS, STEPS = 4, 4
RANKS = {"ddp": 0, "fsdp2": 1, "tp": 3, "all-to-all": 2, "by hand": 1}


def recorded(python, job, out):
    command = [sys.executable, "-m", "simulator", "record", "--python", python, "--out", out]
    command += ["--gpus", GPUS, "--rank", RANKS[job], "--steps", STEPS]
    command += ["--", HERE / "collectives_jobs.py", job]
    subprocess.run(list(map(str, command)), check=True, cwd=HERE.parents[1])
    return json.loads(gzip.decompress(out.read_bytes()))


def collectives(recording):
    groups = {each["pg_name"]: each["ranks"] for each in recording["distributedInfo"]["pg_config"]}
    marks = [each for each in recording["traceEvents"] if each["name"].startswith("standin {")]
    marks.sort(key=lambda each: each["ts"])
    labels = [json.loads(each["name"][8:].replace("'", '"')) for each in marks]
    return [[each["kind"], each["bytes"], groups[each["group"]]] for each in labels]


def real(python, job, folder):
    command = [python, HERE / "collectives_jobs.py", job, folder, str(GPUS), str(STEPS)]
    subprocess.run(command, check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    return json.loads((folder / f"{RANKS[job]}.json").read_text())


def both_sides(python, job, folder):
    recording = recorded(python, job, folder / "job.rec")
    sides = {"gloo": real(python, job, folder), "recorded": collectives(recording)}
    return {"job": job, "torch": recording["clustersim"]["torch"], **sides}


if __name__ == "__main__":
    with (HERE / "recorded-collectives.jsonl").open("a") as file:
        for job in sys.argv[2:] or RANKS:
            with tempfile.TemporaryDirectory() as folder:
                print(json.dumps(both_sides(sys.argv[1], job, Path(folder))), file=file, flush=True)
