"""`clustersim record`. Set CLUSTERSIM_TORCH_PYTHON to a Python with PyTorch to run them all."""

import gzip
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import simulator
from simulator.cli import main
from simulator.measured.recordings.reader import read_recording
from simulator.recorder import stored
from simulator.recorder.inside.steps import Steps

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
TORCH = os.environ.get("CLUSTERSIM_TORCH_PYTHON")
needs_torch = pytest.mark.skipif(not TORCH, reason="CLUSTERSIM_TORCH_PYTHON is not set")
RECORDS = list(map(json.loads, (DATA / "recorded-collectives.jsonl").read_text().splitlines()))


def record(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(["record", "--gpus", "4", "--out", "job.rec", *arguments])
    return ended.value.code


def files(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


@pytest.fixture
def work(tmp_path, monkeypatch):
    (tmp_path / "work" / "out" / "step-9").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    Path("out/step-9/model.pt").write_text("weights")
    Path("out/latest").symlink_to("step-9")
    Path("log.txt").write_text("old\n")
    return tmp_path / "work"


@pytest.mark.parametrize("job", ["ddp", "fsdp2", "tp", "all-to-all", "by hand"])
def test_recorded_collectives_equal_those_of_real_processes(job):
    found = [each for each in RECORDS if each["job"] == job]
    assert found and all(each["gloo"] and each["recorded"] == each["gloo"] for each in found)


@needs_torch
def test_they_still_do(tmp_path):
    both = runpy.run_path(str(DATA / "record_collectives.py"))["both_sides"](TORCH, "tp", tmp_path)
    assert both["gloo"] and both["recorded"] == both["gloo"]


@pytest.mark.parametrize(
    ("calls", "ends"),
    [
        ("..a..a..a", [2, 5, 8]),  # accumulation; each dot is a backward
        (".ab.ab.ab", [2, 5, 8]),
        (".a.a.b.a.a.b", [5, 11]),  # a critic that steps twice as often
        (".aaz.aaz", [3, 7]),  # an engine that steps its optimizer for each group of weights
        ("aaa", [0, 1, 2]),  # no gradients
    ],
)
def test_steps_end_with_the_last_optimizer(calls, ends):
    found, optimizers = {}, {name: object() for name in calls}
    steps = Steps(lambda: None, lambda number: found.update({number: at}))
    for at, call in enumerate(calls):  # noqa: B007
        steps.backward(lambda: None) if call == "." else steps.stepped(optimizers[call])
    assert [found[number + 1] for number in range(steps.count)] == ends


ROTATION = """
from simulator.recorder.inside.guard import guard
overlay = guard()
import os, pathlib, shutil, subprocess, tempfile
open("log.txt", "a").write("new")
assert open("log.txt").read() == "old\\nnew"
shutil.rmtree("out")
overlay.sealed = True
os.makedirs("out/tmp-1/deep")
pathlib.Path("out/tmp-1/deep/model.pt").write_text("spoiled")
os.rename("out/tmp-1", "out/step-1")
assert pathlib.Path("out/step-1/deep/model.pt").read_text() == "spoiled"
assert "step-1" in os.listdir("out")
with tempfile.NamedTemporaryFile(dir="out", delete=False) as file:
    file.write(b"spoiled")
os.replace(file.name, "out/step-9/model.pt")
open("out/latest/model.pt", "wb").close()
shutil.copy("log.txt", "out/step-9/model.pt")
os.rename("out/step-9/model.pt", "out/step-9/model.bak")
os.remove("out/step-9/model.pt")
os.remove("out/latest")
os.symlink("step-1", "out/latest")
shutil.move("out/step-9", "out/older")
os.system("rm -r out")
subprocess.run(["cp", "log.txt", "out/step-9/model.pt"], check=True)
"""


def test_rotating_checkpoints_changes_no_file(work, tmp_path):
    before = files(work)
    (tmp_path / "scratch").mkdir()
    added = {"PYTHONPATH": str(ROOT), "CLUSTERSIM_RECORDING_FOLDER": str(tmp_path / "scratch")}
    added["TRITON_CACHE_DIR"] = added["HF_HUB_CACHE"] = str(work)
    subprocess.run([sys.executable, "-c", ROTATION], env=os.environ | added, check=True)
    assert files(work) == before


def test_a_recording_of_version_1_still_opens_and_runs():
    path = DATA / "recording-1.json.gz"
    header = read_recording(path).header
    assert (header.parameters, header.tokens, header.peak_allocated_bytes) == (11584, 24, 2**20)
    result = simulator.run({"recording": str(path), "cluster": {"preset": "dgx-h100", "gpus": 8}})
    assert result.summary()["step_time_s"] == pytest.approx(header.step_s, rel=0.05)


@pytest.mark.parametrize("kind", ["send", "recv", "all_reduce"])
def test_record_says_that_sends_cannot_be_replayed(work, capfd, monkeypatch, kind):
    mark = {"cat": "user_annotation", "name": "standin " + str({"group": "0", "kind": kind})}
    facts = {"gpus": 4, "rank": 0, "parameters": 5, "groups": {}, "device": "cpu", "step_s": 1}
    made = stored.recording_of({"traceEvents": [mark]}, facts | {"peak_allocated_bytes": None})
    monkeypatch.setattr("simulator.recorder.launch.record", lambda _: made)
    assert record("--", "train.py") == 0
    assert ("pipeline" in capfd.readouterr().err) == (kind != "all_reduce")


def test_nothing_private_is_stored():
    label = {"cat": "user_annotation", "name": "load /home/secret"}
    kernel = {"cat": "kernel", "name": "gemm", "args": {"stream": 7, "kernel_file": "/secret.py"}}
    process = {"ph": "M", "name": "process_name", "args": {"name": "secret"}}
    trace = {"host_name": "secret", "traceName": "secret", "traceEvents": [label, kernel, process]}
    recording = stored.recording_of(trace, {"gpus": 2, "rank": 0, "parameters": 5, "groups": {}})
    text = gzip.decompress(stored.packed(recording)).decode()
    assert text.startswith('{"clustersim": {"version": 1') and "secret" not in text
    assert recording["traceEvents"] == [kernel | {"args": {"stream": 7}}]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--", "train.py"], "train.py: no such file"),
        (["--rank", "4", "--", "log.txt"], "4 GPUs have no rank 4"),
        (["--python", "./none", "--", "log.txt"], "./none is not a program"),
        (["--out", "log.txt", "--", "train.py"], "no record of writing it"),
    ],
)
def test_bad_input_is_refused(work, capfd, arguments, said):
    assert record(*arguments) == 2
    assert said in capfd.readouterr().err


@needs_torch
@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("import torch\ntry: 1 / 0\nfinally: torch.save(1, 'new.pt')", "with ZeroDivisionError"),
        ("pass", "took no optimizer step"),
        ("import os; os.system('torchrun train.py')", "starts its own training processes"),
    ],
)
def test_a_script_that_does_not_train_is_refused(work, capfd, script, said):
    Path("train.py").write_text(script)
    before = files(work)
    assert record("--python", TORCH, "--", "train.py") == 2
    assert said in capfd.readouterr().err and files(work) == before


COMPILED = """
import torch
torch.distributed.init_process_group("nccl")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer, forward = torch.optim.SGD(model.parameters()), torch.compile(model, backend="aot_eager")
while True:
    forward(torch.ones(2, 8)).sum().backward()
    optimizer.step()
"""


@needs_torch
def test_a_compiled_model_is_recorded(work):
    Path("train.py").write_text(COMPILED)
    assert record("--python", TORCH, "--", "train.py") == 0
    assert f"'bytes': {4 * (8 * 8 + 8)}," in gzip.decompress(Path("job.rec").read_bytes()).decode()


@needs_torch
def test_savers_write_nothing_and_mocked_streams_are_marked(work):
    before = files(work)
    assert record("--python", TORCH, "--", str(DATA / "mocked_cuda_job.py")) == 0
    recording = json.loads(gzip.decompress(Path("job.rec").read_bytes()))
    assert {k: v for k, v in files(work).items() if k in before} == before
    assert files(work).keys() - before.keys() == {"job.rec", ".clustersim-written"}
    facts = recording["clustersim"]
    assert (facts["peak_allocated_bytes"], facts["parameters"], facts["tokens"]) == (123, 40, 3)
    marks = [each for each in recording["traceEvents"] if each["cat"] == "user_annotation"]
    names = [each["name"].split() for each in sorted(marks, key=lambda each: each["ts"])]
    assert [(name[0], name[-1]) for name in names if name[0].startswith(("event", "stream"))] == [
        *[("event-record", "0"), ("event-wait", "1")],  # the group's stream follows the caller's
        *[("event-record", "1"), ("event-wait", "0")],  # and the caller waits for it
        *[("stream", "0"), ("stream", "1")],
    ]
