"""Uneven documents: what each microbatch costs, and who waits for it."""

import re

import numpy as np
import pytest
from helpers import LLAMA, SEQ_LEN, exactly, ideal, refusal, step_s, summary

import simulator
from schedules.build.batches import sample_of
from schedules.build.draws import draws_of
from simulator.scenario.resolve.setup import prepare

PEAK_FLOPS = 100e12
FLOPS_A_PAIR = 3 * LLAMA["layers"] * 4 * LLAMA["hidden"]  # in all layers and both passes
LONG_TAIL = {"batch.seq_len": 4096, "batch.documents": {"median": 200, "sigma": 2}}


def drawn(scenario, keys):
    """Each replayed step's share of the run, and the documents of its sequences."""
    setup = prepare(scenario, keys)
    sample, places = sample_of(setup.job), range(setup.job.global_batch)
    draws = draws_of(setup.job, setup.pipeline.orders)
    return [(share, [sample.sequence(step, n) for n in places]) for step, share in draws]


def figures(scenario, overrides=None):
    return summary(scenario, overrides) | {"scenario": None}


@pytest.mark.parametrize("packing", ["packed", "balanced", "padded"])
@pytest.mark.parametrize("length", [SEQ_LEN, 10 * SEQ_LEN])
def test_documents_that_fill_their_sequences_change_nothing(packing, length):
    scenario = ideal(LLAMA, 8, 4, pp=2, cp=2, cluster={"preset": "dgx-h100"})
    whole = {"batch.documents.lengths": [length], "batch.packing": packing}
    assert figures(scenario, whole) == figures(scenario)


def test_short_documents_cost_only_their_own_attention_and_the_same_memory():
    plain, short = figures(ideal(LLAMA)), figures(ideal(LLAMA), {"batch.documents.lengths": [32]})
    saved_flops = FLOPS_A_PAIR * (SEQ_LEN**2 - 4 * 32**2) / 2
    assert short["step_time_s"] == exactly(plain["step_time_s"] - saved_flops / PEAK_FLOPS)
    assert short["peak_memory_bytes"] == plain["peak_memory_bytes"]
    assert short["mfu"] == pytest.approx(1, abs=1e-3)


def test_replicas_wait_for_the_one_with_the_most_attention():
    scenario = ideal(LLAMA, 4, 2)
    most = mean = 0
    for share, sequences in drawn(scenario, LONG_TAIL):
        pairs = [sum(n * n for n in each) / 2 for each in sequences]
        most += share * max(sum(pairs[replica::4]) for replica in range(4))
        mean += share * sum(pairs) / 4
    whole_s = step_s(scenario, {"batch.seq_len": 4096})
    uneven = summary(scenario, LONG_TAIL)
    assert uneven["step_time_s"] == exactly(whole_s - FLOPS_A_PAIR * (4096**2 - most) / PEAK_FLOPS)
    waited_s = FLOPS_A_PAIR * (most - mean) / PEAK_FLOPS
    assert uneven["breakdown_s"]["waiting"] == exactly(waited_s)
    added = waited_s / (uneven["step_time_s"] - waited_s)
    said = re.match(r"Uneven documents add (\d+)% to the step", uneven["explanation"][1])
    assert int(said[1]) == pytest.approx(100 * added, abs=1)


@pytest.mark.parametrize(("seed", "parallel"), list(enumerate([{}, {"zero": 3}, {"pp": 2}])))
def test_balanced_beats_packed_on_a_long_tail(seed, parallel):
    scenario = ideal(LLAMA, 4, 4, **parallel) | {"seed": seed}
    packed, balanced = (
        summary(scenario, LONG_TAIL | {"batch.packing": each}) for each in ("packed", "balanced")
    )
    assert balanced["step_time_s"] < packed["step_time_s"]
    assert balanced["mfu"] * balanced["step_time_s"] == pytest.approx(
        packed["mfu"] * packed["step_time_s"]
    )


def test_a_padded_microbatch_is_as_long_as_its_longest_document():
    keys = {"batch.documents.lengths": [16, 40, 100], "batch.packing": "padded"}
    scenario = ideal(LLAMA, 1, 3, micro=2)
    alone = {n: summary(ideal(LLAMA, micro=2), {"batch.seq_len": n}) for n in (16, 40, 100)}
    mean_s = sum(
        share * alone[max(sequences[first::3])[0]]["step_time_s"]
        for share, sequences in drawn(scenario, keys)
        for first in range(3)
    )
    padded = summary(scenario, keys)
    assert padded["step_time_s"] == exactly(mean_s)
    assert padded["peak_memory_bytes"] == alone[100]["peak_memory_bytes"]
    assert padded["tokens_per_s"] == pytest.approx(2 * (16 + 40 + 100) / padded["step_time_s"])


def test_each_rank_of_a_ring_attends_to_the_pairs_in_its_own_chunks():
    """Counted token by token. Rank r has chunks r and 3 − r."""
    scenario, keys = ideal(LLAMA, 2, cp=2), {"batch.documents.lengths": [80]}
    chunks = sum(
        share * (np.concatenate([np.arange(n) for n in lengths]) + 0.5).reshape(4, -1).sum(axis=1)
        for share, (lengths,) in drawn(scenario, keys)
    )
    expected = np.array([chunks[0] + chunks[3], chunks[1] + chunks[2]])
    compute_s = simulator.run(scenario, keys).ranks["compute_s"].to_numpy()
    even_s = summary(scenario)["breakdown_s"]["compute"]
    saved_s = FLOPS_A_PAIR * (SEQ_LEN**2 / 4 - expected) / PEAK_FLOPS
    assert compute_s == exactly(even_s - saved_s, 30)
    assert summary(scenario, keys)["breakdown_s"]["waiting"] > 0


@pytest.mark.parametrize(
    "text",
    [
        "16\n40\n1200\n",
        "\ufeffMy corpus\r\nlength\r\n16\r\n\r\n40\r\n0\r\n1,200\r\n",
        'id,length,text\n7,16,"two\nlines"\n8,40,b\n9,1200,c\nTotal,1256,\n',
        "id;Length;source\n7;16;web\n8;40.0;books\n9;1200;web\n",
        "[16, 40, 1200]",
    ],
)
def test_a_file_of_lengths_is_read_beside_the_scenario_however_it_was_saved(text, tmp_path):
    (tmp_path / "lengths.txt").write_text(text, encoding="utf-8")
    batch = "batch: {global: 4, seq_len: 2048, documents: {lengths: lengths.txt}}"
    (tmp_path / "job.yaml").write_text(f"model: gpt2\ncluster: {{preset: ideal, gpus: 1}}\n{batch}")
    assert prepare(tmp_path / "job.yaml").job.data.lengths.tolist() == [16, 40, 1200]
    assert summary(summary(tmp_path / "job.yaml")["scenario"])["step_time_s"] > 0


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("16\n-4\n", ":2", "not a length"),
        ("16\n1.234\n", ":2", "not a length"),
        ("a,b\n1,2\n", ":1", "2 columns"),
        ("16\n9e99\n", ":2", "not a length"),
        ("length\nNaN\n16\n", ":2", "not a length"),
        ("", "", "no lengths"),
    ],
)
def test_a_faulty_file_of_lengths_is_refused_with_its_line(text, line, words, tmp_path):
    (path := tmp_path / "lengths.csv").write_text(text)
    problem = refusal(ideal(LLAMA), {"batch.documents.lengths": str(path)})
    assert problem.where == f"{path}{line}" and words in problem.cause


def test_a_file_of_lengths_is_read_once_until_it_changes(tmp_path):
    (path := tmp_path / "lengths.txt").write_text("16\n40\n")
    keys = {"batch.documents": str(path)}
    first = prepare(ideal(LLAMA), keys).job.data
    assert prepare(ideal(LLAMA, 2), keys).job.data is first
    path.write_text("16\n40\n7\n")
    assert prepare(ideal(LLAMA), keys).job.data.lengths.tolist() == [16, 40, 7]


@pytest.mark.parametrize("documents", [{"median": 600}, {"lengths": [8], "median": 8}, [0]])
def test_documents_need_lengths_or_a_distribution(documents):
    assert refusal(ideal(LLAMA), {"batch.documents": documents}).key.startswith("batch.documents")
