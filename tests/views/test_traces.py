"""The traces hold what was simulated, in the forms that Perfetto and HTA read."""

import gzip
import json
import re
from collections import Counter, defaultdict
from decimal import Decimal

import pytest
from helpers import DATA, GB, ideal, profiled
from hypothesis import given
from strategies import examples, scenarios

import simulator
from simulator.ops import compute, recv, send
from simulator.views.trace_writers import selection

HTA = [json.loads(line) for line in (DATA / "hta-figures.jsonl").read_text().splitlines()]
PAIR = {"preset": "ideal", "gpus": 2, "nic_bandwidth": "1GB/s"}


@pytest.fixture(scope="module")
def events_of(tmp_path_factory):
    """A result's trace by phase. Its times are exact, so that no rounding hides an overlap."""
    path = tmp_path_factory.mktemp("trace") / "trace.json"

    def read(result, **choices):
        result.write_trace(path, **choices)
        phases = defaultdict(list)
        for event in json.loads(path.read_text(), parse_float=Decimal)["traceEvents"]:
            phases[event["ph"]].append(event)
        return phases

    return read


def names(events, kind):
    return {(e["pid"], e["tid"]): e["args"]["name"] for e in events["M"] if e["name"] == kind}


def ops_in(events):
    return [event for event in events["X"] if event["cat"] != "pass"]


def arrows(events):
    starts, ends = ({event["id"]: event for event in events[phase]} for phase in "sf")
    assert starts.keys() == ends.keys() and len(starts) == len(events["s"])
    return [(start, ends[number]) for number, start in starts.items()]


def rank_traces(result, folder, **choices):
    result.write_rank_traces(folder, **choices)
    texts = [gzip.decompress(path.read_bytes()).decode() for path in folder.glob("*.gz")]
    # This is how HTA finds a file's rank.
    return {int(re.search(r'"rank":\s+(\d+)', text)[1]): json.loads(text) for text in texts}


def test_a_rank_is_a_process_and_a_stream_a_thread(events_of):
    events = events_of(simulator.run("classroom-ddp"))
    assert list(names(events, "process_name").values()) == [f"rank {n}" for n in range(4)]
    threads = names(events, "thread_name")
    own = [e for e in ops_in(events) if e["pid"] == 3 and threads[3, e["tid"]] == "dp"]
    # An all-reduce of 3 ms follows each backward of 4 ms, after 12 ms of forwards.
    assert [(e["ts"], e["dur"]) for e in own] == [(16_000 + 4000 * n, 3000) for n in range(6)]
    assert {e["args"]["bytes"] for e in own} == {50_000_000}


def test_passes_enclose_their_ops_in_the_schedules_order(events_of):
    events = events_of(simulator.run(ideal(profiled(4), 2, 2, pp=2)))
    passes = [(e["name"], e["dur"]) for e in events["X"] if e["cat"] == "pass" and e["pid"] == 1]
    assert passes == [
        (f"{name} {n}", us) for n in (0, 1) for name, us in (("forward", 2000), ("backward", 4000))
    ]


def test_an_arrow_joins_each_send_to_its_receive_even_when_it_takes_no_time(events_of):
    found = Counter(
        (a["pid"], b["pid"]) for a, b in arrows(events_of(simulator.run("classroom-1f1b")))
    )
    assert found == {(a, b): 8 for a in range(4) for b in range(4) if abs(a - b) == 1}


def test_arrows_join_real_peers_among_ranks_that_were_folded(events_of):
    result = simulator.run(ideal(profiled(2), 6, 1, pp=2))
    found = arrows(events_of(result, ranks=[1, 2, 3, 5]))
    assert sorted((a["pid"], b["pid"]) for a, b in found) == [(2, 5), (5, 2)]


def test_a_deep_pipeline_is_traced_in_adjacent_stages(events_of, monkeypatch):
    monkeypatch.setattr(selection, "MOST_OPS", 33)  # a stage has 6, and an end stage 4
    slow = {"faults": [{"kind": "straggler", "rank": 20, "slowdown": 2}]}
    events = events_of(simulator.run(ideal(profiled(40), 40, 1, pp=40), slow))
    assert {event["pid"] for event in events["X"]} == set(range(18, 23))
    assert len(arrows(events)) == 8
    assert [event["name"] for event in events["i"]] == ["rank 20 slowed by 2×"]


def test_too_long_a_trace_ends_early_and_says_so(events_of, monkeypatch):
    monkeypatch.setattr(selection, "MOST_OPS", 10)
    result = simulator.replay([[compute("1ms") for _ in range(30)]], PAIR)
    with pytest.warns(UserWarning, match="ends at 10 ms"):
        assert len(events_of(result)["X"]) == 10
    late = events_of(result, time_s=(0.0275, 1))["X"]
    assert [(e["ts"], e["dur"]) for e in late] == [(27_500, 500), (28_000, 1000), (29_000, 1000)]


def test_counters_follow_the_microbatches_that_each_stage_holds(events_of):
    counters = events_of(simulator.run("classroom-1f1b"))["C"]
    for rank in range(4):
        held = [event["args"]["activations"] for event in counters if event["pid"] == rank]
        assert (max(held), held[-1]) == ((4 - rank) * GB, 0)


def test_jobs_have_processes_of_their_own(events_of):
    jobs = [{"name": name, "model": profiled(1), "placement": {"gpus": 2}} for name in "ab"]
    shared = {"cluster": {"preset": "ideal", "gpus": 4}, "batch": {"global": 2}, "jobs": jobs}
    processes = names(events_of(simulator.run(shared)), "process_name")
    assert list(processes.values()) == [f"{job} · rank {n}" for job in "ab" for n in (0, 1)]


def test_a_dead_rank_does_nothing_after_its_death(events_of):
    dead = {"faults": [{"kind": "gpu_down", "rank": 2, "at": "11.5ms"}]}
    ops = ops_in(events_of(simulator.run("classroom-1f1b", dead)))
    assert max(e["ts"] + e["dur"] for e in ops if e["pid"] == 2 and e["cat"] != "pp") == 11_500


@examples(25)
@given(scenario=scenarios())
def test_slices_nest_and_add_up_and_arrows_land_on_transfers(events_of, scenario):
    result = simulator.run(scenario)
    events, threads = events_of(result), defaultdict(list)
    for event in events["X"]:
        threads[event["pid"], event["tid"]].append(event)
    for slices in threads.values():  # Perfetto drops one that overlaps by a nanosecond
        open_until = []
        for event in sorted(slices, key=lambda event: (event["ts"], -event["dur"])):
            open_until = [end for end in open_until if end > event["ts"]]
            open_until.append(event["ts"] + event["dur"])
            assert event["ts"] >= 0 and open_until[-1] == min(open_until)
    rank = events["X"][0]["pid"]
    table = result.ops([rank])
    traced_us = sum(event["dur"] for event in ops_in(events) if event["pid"] == rank)
    assert float(traced_us) == pytest.approx(1e6 * (table.end_s - table.start_s).sum())
    sizes = {(e["pid"], e["tid"], e["ts"]) for e in ops_in(events) if "bytes" in e["args"]}
    for end in events["s"] + events["f"]:
        assert (end["pid"], end["tid"], end["ts"]) in sizes


@pytest.mark.parametrize("recorded", HTA, ids=lambda row: row["name"])
def test_hta_found_the_overlap_and_compute_that_we_report(recorded, tmp_path):
    result = simulator.run(recorded["scenario"])
    (axis,) = (each for each in result.summary()["overlap"].values() if each["traffic_s"])
    # HTA gives each rank's share, and ours is of their summed traffic.
    traces, flying_us = rank_traces(result, tmp_path), []
    for rank, percent in zip(recorded["ranks"], recorded["overlap_percent"], strict=True):
        busy = {True: set(), False: set()}
        for event in traces[rank]["traceEvents"]:
            if event["ph"] == "X":
                assert event["args"]["stream"] == event["tid"] and event["cat"] == "kernel"
                communicates = bool(re.match("nccl.*Kernel", event["name"]))
                busy[communicates].update(range(event["ts"], event["ts"] + event["dur"]))
        flying_us.append(len(busy[True]))
        # Today's files still hold what HTA read.
        assert 100 * len(busy[True] & busy[False]) / len(busy[True]) == pytest.approx(
            percent, abs=0.01
        )
    theirs = sum(us * share for us, share in zip(flying_us, recorded["overlap_percent"]))
    ours = 100 * axis["hidden_s"] / axis["traffic_s"]
    assert ours == pytest.approx(theirs / sum(flying_us), abs=0.05)
    assert list(1e6 * result.ranks.busy_s) == pytest.approx(recorded["compute_us"], rel=1e-3)


def test_a_users_names_stay_text_and_do_not_pass_for_transfers(events_of, tmp_path):
    odd = 'nccl "Kernel" Sync\\'
    result = simulator.replay(
        [[compute("1ms", name=odd), send("1MB", 1, stream=odd)], [recv(0)]], PAIR
    )
    events = events_of(result)
    assert odd in names(events, "thread_name").values() and events["X"][0]["name"] == odd
    kernels = [e["name"] for e in rank_traces(result, tmp_path)[0]["traceEvents"] if e["ph"] == "X"]
    assert [bool(re.match("nccl.*Kernel|.*Sync", name)) for name in kernels] == [False, True]


def test_rank_traces_replace_only_their_own_kind(tmp_path):
    result = simulator.run("classroom-ddp")
    (tmp_path / "rank-3.json").write_text("a real profile")
    result.write_rank_traces(tmp_path)
    assert set(rank_traces(result, tmp_path, ranks=[1])) == {1}
    assert (tmp_path / "rank-3.json").read_text() == "a real profile"


@pytest.mark.parametrize("write", ["write_trace", "write_report", "write_rank_traces"])
def test_a_bad_path_is_refused(write, tmp_path):
    result = simulator.replay([[compute("1ms")]], PAIR)
    (tmp_path / "file").touch()
    for path, said in ((None, "is not a path"), (tmp_path / "file" / "below", "cannot be written")):
        with pytest.raises(simulator.ScenarioError, match=said):
            getattr(result, write)(path)
