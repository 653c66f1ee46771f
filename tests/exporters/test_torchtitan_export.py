"""Exports to torchtitan, against what 0.4.0 made of them (data/record_torchtitan.py)."""

import gzip
import hashlib
import json
import re
import subprocess
from functools import cache
from pathlib import Path

import pytest
from helpers import summary

from schedules.build.counting import parameters
from schedules.frameworks.registry import beyond_the_framework
from simulator.exporters.export import launch_of
from simulator.importers.registry import import_launch
from simulator.importers.torchtitan.flavors import FLAVORS
from simulator.scenario.resolve.setup import prepare

RECORD = Path(__file__).parents[1] / "data" / "torchtitan-launches.jsonl.gz"
RECORDS = [json.loads(line) for line in gzip.decompress(RECORD.read_bytes()).splitlines()]
JOBS = [each for each in RECORDS if "scenario" in each]
BASE = {
    "model": "llama3.1-8b",
    "cluster": {"preset": "dgx-h100", "gpus": 8},
    "batch": {"global": 8, "seq_len": 1024},
    "parallel": {"zero": 3},
    "training": {"framework": "torchtitan", "fusions": ["norm"]},
}


@cache
def exported(number):
    setup = prepare(JOBS[number]["scenario"])
    flaws = {flaw.key for flaw in beyond_the_framework(setup.job, None)}
    return setup, launch_of(setup, "torchtitan"), flaws


def runnable():
    return [n for n in range(len(JOBS)) if not exported(n)[2]]


def test_flavors_have_the_parameters_that_torchtitan_builds():
    for record in (each for each in RECORDS if "model" in each):
        family, name = record["model"]
        flavor = FLAVORS[family][name]
        ours = parameters(prepare(BASE | {"model": dict(flavor.keys)}).job.model)
        assert ours == pytest.approx(record["parameters"], rel=1e-6), name
        assert flavor.longest == record["longest"]


def test_exports_are_those_that_torchtitan_checked():
    for number, record in enumerate(JOBS):
        code = re.sub(r"(?m)^#.*\n", "", exported(number)[1].text)
        digest = hashlib.sha256(code.encode()).hexdigest()
        assert digest == record["sha256"], "the export changed: run record_torchtitan.py"


def test_torchtitan_accepts_every_job_that_has_no_warning():
    assert len(runnable()) > len(JOBS) / 2
    for number in runnable():
        record, setup = JOBS[number], exported(number)[0]
        assert "refused" not in record
        assert record["dp"] == setup.job.mesh.dp
        assert record["tokens"] == record["scenario"]["batch"]["global"] * setup.job.seq_len
        if setup.job.mesh.pp > 1:
            assert record["split"] == setup.pipeline.split
            passes = [[each for each in row if "REDUCE" not in each] for row in record["orders"]]
            if setup.pipeline.name != "1f1b":  # whose list PyTorch only draws, and misnumbers
                assert passes == [list(map(str, order)) for order in setup.pipeline.orders]


def test_export_then_import_is_the_same_job():
    unsaid = {n: {each.key for each in exported(n)[1].unsaid} for n in runnable()}
    said = [number for number, keys in unsaid.items() if keys <= {"training.fusions"}]
    assert len(said) >= 0.95 * len(runnable())
    for number in said[::5]:
        back = import_launch("torchtitan", exported(number)[1].text, "any name")
        assert not back.gaps
        ours, theirs = (summary(s) for s in (JOBS[number]["scenario"], back.scenario))
        for key in ("step_time_s", "peak_memory_bytes"):
            assert theirs[key] == pytest.approx(ours[key], rel=1e-9), number


def test_the_json_that_torchtitan_saves_imports_as_the_same_job():
    for number in runnable():
        job = exported(number)[0].job
        text = json.dumps(JOBS[number]["saved"])
        given = {"cluster.gpus": job.mesh.size, "cluster.preset": "dgx-b200"}
        back = import_launch("torchtitan", text, "saved", given)
        if back.gaps:  # which the JSON leaves to the names of classes, or to another file
            open_keys = {"cp_style", "precision", "schedule", "virtual_stages", "ep"}
            assert {key.rpartition(".")[2] for key in back.gaps} <= open_keys
            continue
        theirs = prepare(back.scenario).job
        assert parameters(theirs.model) == parameters(job.model)
        for name in ("mesh", "micro", "microbatches", "zero", "recompute", "keep", "loss", "lora"):
            assert getattr(theirs, name) == getattr(job, name), name
        assert ("tp" in theirs.overlap) == ("tp" in job.overlap)
        assert theirs.dispatcher == job.dispatcher


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"parallel.zero": 1}, "parallel.zero"),
        ({"parallel.cp": 2}, "parallel.cp_style"),
        ({"model": "mixtral-8x7b"}, "model"),
        ({"training.precision": "fp8"}, "training.precision"),
        ({"training.recompute": "per-op"}, "training.recompute"),
        ({"batch.seq_len": 2**18}, "batch.seq_len"),
    ],
)
def test_what_cannot_be_said_is_listed(changes, key):
    assert [each.key for each in launch_of(prepare(BASE, changes), "torchtitan").unsaid] == [key]


def test_the_script_writes_an_own_schedule_and_runs_no_text_of_the_user(tmp_path):
    rows = [["0F0", "0F1", "0B0", "0B1"], ["1F0", "1F1", "1B1", "1B0"]]
    changes = {"name": "a\nRECIPE\n$(touch x)", "parallel.pp": 2, "parallel.schedule": rows}
    launch = launch_of(prepare(BASE, changes), "torchtitan")
    subprocess.run(["bash", "-c", "torchrun() { :; }\n" + launch.text], cwd=tmp_path, check=True)
    assert len(list(tmp_path.iterdir())) == 2
    assert (tmp_path / "clustersim_schedule.csv").read_text().split() == list(map(",".join, rows))
    back = import_launch("torchtitan", launch.text, "x").scenario
    assert (back["name"], back["parallel"]["schedule"]) == ("a RECIPE $(touch x)", rows)
    assert not launch.unsaid


def test_an_eager_norm_is_listed_and_the_bare_recipe_has_a_fused_one():
    launch = launch_of(prepare(BASE, {"training.fusions": []}), "torchtitan")
    assert [each.key for each in launch.unsaid] == ["training.fusions"]
    bare = re.sub(r"(?m)^# clustersim.*", "", launch.text)
    for text, is_fused in ((launch.text, False), (bare, True)):
        job = prepare(import_launch("torchtitan", text, "x").scenario).job
        assert ("norm" in job.fusions) == is_fused
    assert "fusions" not in launch_of(prepare(BASE), "torchtitan").text


@pytest.mark.parametrize("name", ["a b.yaml", "x.YML", "x.toml", "x.json", "x.py"])
@pytest.mark.parametrize("framework", ["torchtitan", "megatron"])
def test_a_script_imports_whatever_its_file_is_named(framework, name):
    changes = {"parallel.cp": 2, "parallel.cp_style": "all-gather", "training.framework": framework}
    text = launch_of(prepare(BASE, changes), framework).text
    back = import_launch(framework, text, name)
    assert back.scenario == import_launch(framework, text, "launch.sh").scenario
    assert back.scenario["parallel"]["cp"] == 2
    assert not back.not_modelled
