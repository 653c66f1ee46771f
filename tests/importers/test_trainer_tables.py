"""The tools' tables against the packages' own arguments (data/record_trainer_arguments.py)."""

import json
from pathlib import Path

import pytest

from simulator.importers.trainer.arguments import File, check, is_on
from simulator.importers.trainer.tables import matching, tool

RECORD = json.loads((Path(__file__).parents[1] / "data" / "trainer_arguments.json").read_text())
# The packages declare these as None, and settle them later or leave them to TRL.
SETTLED_LATER = {"recompute", "bf16", "optimizer", "samples", "epochs"}


def table_of(name):
    base, _, trainer = name.partition(".")
    return tool(base).extended(tool(base).trainers[trainer]) if trainer else tool(base)


def declared(name):
    is_trainers = name.startswith(("trl", "llamafactory"))
    return (RECORD["trainer"] if is_trainers else {}) | RECORD[name]


@pytest.mark.parametrize("name", RECORD)
def test_a_tables_defaults_are_the_packages(name):
    table, own = table_of(name), declared(name)
    compared = 0
    for setting, keys in table.names.items():
        key = keys.split()[0]
        if key not in own or (own[key] is None and setting in SETTLED_LATER):
            continue
        if (name, setting) in {("accelerate", "gpus"), ("llamafactory", "gpus")}:
            continue  # all that there are, and a default that counts only under Ray
        if setting == "kl" and name != "trl.grpo":
            continue  # in other trainers, beta weighs something else
        if name == "trl.ppo" and key not in RECORD[name]:
            continue
        assert table.defaults.get(setting) == own[key] or not (
            table.defaults.get(setting) or (is_on(own[key]) and own[key] != "auto")
        ), key
        compared += 1
    assert compared


@pytest.mark.parametrize("name", RECORD)
def test_an_argument_that_is_on_by_default_is_accounted_for(name):
    """Otherwise a config that spells the default would be warned of, and turning it off not."""
    table = table_of(name)
    read = " ".join(table.names.values()).split()
    unread = {key: value for key, value in declared(name).items() if key not in read}
    weighty = {k: v for k, v in unread.items() if is_on(v) and not matching([k], table.harmless)}
    assert weighty == {key: table.usual.get(key) for key in weighty}


@pytest.mark.parametrize("name", RECORD)
def test_no_real_argument_is_taken_for_a_misspelling(name):
    assert check(File(name, table_of(name), dict.fromkeys(declared(name)), {})) is None
