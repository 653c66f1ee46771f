"""Damaged text gives an answer or a refusal, from each parser that we wrote.

These runs are short and seeded. `make hunt` makes them longer.
"""

import json
import math
import re
from contextlib import contextmanager
from fractions import Fraction
from random import Random

import pytest
from helpers import DATA, MS, ideal, profiled, summary
from strategies import SCALE, SEED

from simulator import ScenarioError, units
from simulator.importers import printing
from simulator.importers.deepspeed.config import import_deepspeed
from simulator.importers.megatron.launch import import_megatron
from simulator.scenario.read import yaml_text
from simulator.studies.accuracy.run_tables import read_runs

NUMBERS = ["0", "1", "2", "3", "-1", "0.5", "1e9", "1e308", "1e-320", "nan", "inf", "²", "٣"]
NUMBERS += ["9" * 30, "9" * 5000, "08", "1_0", "1,5", "1.000", '""']
MARKS = [*"\"'`\\$(){}[]<>|&;#=*!:,.%-+ \t\n", "é", "\x1b", "\x85", "\u2028", "\ufeff"]
SHELL = ["$(", "${", "$((", "))", "[[", "]]", "<<E\n", ";;", "&&", "||", "+=(", "[@]", ":-", "$1"]
SHELL += [f" {word} " for word in ("if", "then", "fi", "case", "esac", "for", "do", "done", "eval")]
SHELL += ["\nf() { f; }; f\n", "\nlet TP=TP**9\n", "\nMODEL[9]=x\n", "\nunset TP\n", " bash -c "]
SCRIPT = (DATA / "launch-llama.sh").read_text()
RECORDED = (DATA / "megatron-arguments.jsonl").read_text().splitlines()
FLAGS = [json.loads(row)["flags"] for row in RECORDED]
RARER = (
    " --window-size 128,0 --window-attn-skip-freq 2 --num-distributed-optimizer-instances 2"
    " --step-batch-size-schedule '0:8 1B:16' --recompute-modules moe_act --ddp-bucket-size 4096"
    " --moe-layer-freq [0]*1+[1]*3 --pipeline-model-parallel-layout 'Et*2|(t)*2L' --zero-stage 1"
)


def damaged(starts, pieces, count):
    """Texts with a few pieces inserted, numbers changed, or stretches cut or repeated."""
    for number in range(count * SCALE):
        random = Random(f"{SEED} {number}")
        text = random.choice(starts)
        for _ in range(random.randint(1, 3)):
            start, other = (random.randint(0, len(text)) for _ in range(2))
            numbers = [found.span() for found in re.finditer(r"[0-9]+", text)] or [(0, 0)]
            start, end, new = random.choice(
                [
                    (start, start + random.randint(0, 2), random.choice(pieces)),
                    (start, start + random.randint(1, 12), ""),
                    (start, start, text[other : other + random.randint(1, 40)]),
                    (*random.choice(numbers), random.choice(NUMBERS)),
                ]
            )
            text = text[:start] + new + text[end:]
        yield text


@contextmanager
def may_refuse(text):
    try:
        yield
    except ScenarioError as error:
        assert error.problems[0].fix and len(str(error)) < 20_000, text
    except Exception as error:
        error.add_note(f"for {text!r}")
        raise


def assert_prints_its_scenario(imported):
    text = printing.yaml_text(imported)
    try:
        assert yaml_text.parse(text, "printed")[0] == imported.scenario
    except ScenarioError as error:
        raise AssertionError(text) from error
    json.dumps(printing.document(imported), allow_nan=False)


@pytest.mark.parametrize(
    ("parse", "scales"),
    [
        (units.seconds, {"ms": Fraction(1, 1000), "min": 60, "d": 86400, "": 1}),
        (units.size_bytes, {"GiB": 2**30, "MB": 10**6, "": 1}),
        (units.bytes_per_s, {"Gbps": 10**9 // 8, "GB/s": 10**9, "Mb/s": 10**6 // 8, "": 1}),
        (units.amount, {"T": 10**12, "B": 10**9, "": 1}),
        (units.flops, {"TFLOP/s": 10**12, "": 1}),
        (units.share, {"%": Fraction(1, 100), "": 1}),
        (units.whole, {"": 1}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_quantity_is_its_digits_times_its_unit(parse, scales):
    starts = [number + unit for number in ("8_192", "1.5 ", "25e3") for unit in scales]
    for text in damaged(starts, [*MARKS, *"eE_kKibBs/"], 500):
        with may_refuse(text):
            value = parse(text)
            assert math.isfinite(value), text
            digits, unit = re.fullmatch(r"(.*[0-9_.])\s*(.*)", text.strip(), re.S).groups()
            if unit in scales and len(digits) < 100:
                exact = Fraction(digits.replace("_", "")) * scales[unit]
                assert value == pytest.approx(exact, rel=1e-12, abs=1e-290), text


def test_scripts():
    for text in damaged([SCRIPT], MARKS + SHELL, 60):
        with may_refuse(text):
            assert_prints_its_scenario(import_megatron(text, "run.sh"))


def test_flags():
    starts = [f"torchrun --nproc_per_node 8 --nnodes 4 train.py {flags}" for flags in FLAGS]
    starts += [text + RARER for text in starts[::3]]
    starts += ["MODEL_ARGS:" + re.sub(r" ?(--\S+)", r"\n  \1:", flags) for flags in FLAGS[::3]]
    for text in damaged(starts, MARKS, 60):
        with may_refuse(text):
            assert_prints_its_scenario(import_megatron(text, "run.sh"))


def test_deepspeed_configs():
    starts = [(DATA / "deepspeed-zero2.json").read_text()]
    given = {"model": "gpt2", "batch.seq_len": 128}
    for text in damaged(starts, [*MARKS, '"auto"', "'''", "/*", "null", "\\ud800"], 60):
        with may_refuse(text):
            assert_prints_its_scenario(import_deepspeed(text, "ds.json", given))


def test_a_schedule_that_is_accepted_does_all_the_work(tmp_path):
    starts = [path.read_text() for path in sorted(DATA.glob("pytorch-*.csv"))]
    pieces = [*MARKS, *"FBIW", "0F0,", ",3B3", "OVERLAP_F_B", "0SEND_F0", "rank 1"]
    path = tmp_path / "order.csv"
    for text in damaged(starts, pieces, 200):
        path.write_text(text, encoding="utf-8")
        with may_refuse(text):
            figures = summary(ideal(profiled(4), 2, 4, pp=2, schedule=str(path)))
            # Four microbatches of 3 ms through four layers, shared by two ranks.
            assert figures["breakdown_s"]["compute"] == pytest.approx(24 * MS), text


def test_tables_of_runs(tmp_path):
    path = tmp_path / "runs.csv"
    start = (DATA / "weak-scaling.csv").read_text()
    for text in damaged([start, start.replace(",", ";")], MARKS, 60):
        path.write_text(text, encoding="utf-8")
        with may_refuse(text):
            assert all(0 < (run.measured.step_time or 1) < math.inf for run in read_runs(path))
