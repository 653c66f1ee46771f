"""Profiler traces written by hand, whose figures can be worked out on paper."""

import gzip
import json
import random
import tarfile

import pytest

import simulator
from simulator.cli import main
from simulator.measured.traces import file
from simulator.measured.traces.labels import label_of
from simulator.views.html.timeline_data import timeline_data

US = 1e-6
GEMM, FLASH, ADD = "nvjet_tst_128x256", "flash_fwd_kernel<cutlass::half>", "triton_poi_fused_mm_0"
NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"
DESCRIBED = {"Collective name": "allreduce", "In msg nelems": 1000, "Out msg nelems": 1000}
DESCRIBED |= {"dtype": "Float", "Group size": 2, "Process Group Name": "0"}
DESCRIBED |= {"Process Group Description": "mesh_tp", "Process Group Ranks": "[0, 1]"}


def span(category, name, start, end, lane=1, **args):
    times = {"ts": start, "dur": end - start}
    return {"ph": "X", "cat": category, "name": name, "pid": 0, "tid": lane, **times, "args": args}


def launched(name, launch, start, end, lane=7, category="kernel", **args):
    call = span("cuda_driver", "cuLaunchKernel", launch, launch + 4, correlation=launch)
    return [call, span(category, name, start, end, lane, correlation=launch, **args)]


def rank_events(rank, described=DESCRIBED):
    """Rank 1's host is 300 µs late for its second kernel. The all-reduce then moves for 100 µs."""
    late = 300 * rank
    return [
        span("user_annotation", "ProfilerStep#3", 0, 510),
        span("gpu_user_annotation", "ProfilerStep#3", 0, 5000, 7),
        *launched(GEMM, 1, 10, 210),
        *launched(FLASH, 20 + rank * 480 - rank, 210 + late, 310 + late),
        *launched(NCCL, 30 + rank * 469.5, 310 + late, 710, 20, **described),
        *launched(ADD, 40 + rank * 459.7, 710, 760),
        *launched("Memcpy DtoH", 50 + rank * 449.9, 760, 800, category="gpu_memcpy"),
    ]


def write(folder, rank, events, shift=0, world_size=2, name=None, **header):
    events = [event | {"ts": event["ts"] + 1_700_000_000_000_000 + shift} for event in events]
    random.Random(rank).shuffle(events)
    about = {"rank": rank, "world_size": world_size}
    path = folder / (name or f"worker{rank}.pt.trace.json.gz")
    text = json.dumps({**header, "traceEvents": events, "distributedInfo": about})
    path.write_bytes(gzip.compress(text.encode()))
    return path


@pytest.fixture(params=[0, 7000], ids=["one clock", "clocks 7 ms apart"])
def pair(request, tmp_path):
    for rank in (0, 1):
        write(tmp_path, rank, rank_events(rank), rank * request.param)
    return simulator.trace(tmp_path)


def refusal(path):
    with pytest.raises(simulator.ScenarioError) as caught:
        simulator.trace(path)
    return str(caught.value)


def test_each_ranks_step_is_divided_up(pair):
    summary = pair.summary()
    assert summary["step_time_s"] == pytest.approx(800 * US)
    keys = ("compute_s", "exposed_traffic_s", "exposed_copy_s", "idle_s")
    found = [[row[key] / US for key in keys] for row in summary["ranks"]]
    assert found == [pytest.approx([350, 400, 40, 10]), pytest.approx([350, 100, 40, 310])]
    assert {part: round(s / US) for part, s in summary["breakdown_s"].items() if s} == {
        **{"gemm": 200, "attention": 100, "elementwise": 50, "copies": 40},
        **{"host": 160, "tp transfer": 100, "tp waiting": 150},
    }


def test_the_wait_is_told_from_the_transfer_and_the_late_rank_is_named(pair):
    summary = pair.summary()
    (row,) = summary["collectives"]
    assert (row["axis"], row["kind"], row["size_bytes"]) == ("tp", "all_reduce", 4000)
    assert (row["transfer_s"], row["waiting_s"]) == pytest.approx((100 * US, 150 * US))
    assert summary["late_rank"] == 1


def test_what_ifs_follow_the_dependencies_between_streams_and_ranks(pair):
    times_us = {row.change: row.step_time_s / US for row in pair.what_if().itertuples()}
    assert times_us["as recorded"] == pytest.approx(800, abs=1)
    assert times_us["no host delays"] == pytest.approx(350 + 100 + 40, abs=1)
    assert times_us["links twice as fast"] == pytest.approx(750, abs=1)
    assert times_us["kernels twice as fast"] == pytest.approx(800 - 50 - 25, abs=1)


def test_the_hosts_wait_in_a_synchronisation_is_worked_out_again(tmp_path):
    events = [
        span("user_annotation", "ProfilerStep#1", 0, 1200),
        *launched(GEMM, 0, 0, 1000),
        span("cuda_runtime", "cudaStreamSynchronize", 10, 1002, correlation=-7),
        *launched(GEMM, 1095, 1100, 1200),
    ]
    table = simulator.trace(write(tmp_path, 0, events, world_size=1)).what_if()
    times_us = dict(zip(table.change, table.step_time_s / US))
    assert times_us["kernels twice as fast"] == pytest.approx(500 + 100 + 100, abs=1)
    assert times_us["no host delays"] == pytest.approx(1100, abs=1)


def test_a_step_starts_once_the_gpu_has_finished_earlier_work(tmp_path):
    events = [
        span("user_annotation", "ProfilerStep#1", 0, 100),
        span("user_annotation", "ProfilerStep#2", 100, 200),
        span("kernel", GEMM, 0, 500, 7, correlation=999),  # launched before the recording
        *launched(GEMM, 10, 500, 900),
        *launched(GEMM, 110, 900, 1500),
    ]
    summary = simulator.trace(write(tmp_path, 0, events, world_size=1)).summary()
    assert (summary["steps"], summary["step_time_s"]) == (2, pytest.approx(500 * US))


def test_an_old_trace_describes_its_collective_round_the_launch(tmp_path):
    shapes = {"Input Dims": [[10, 50]], "Input type": ["c10::BFloat16"]}
    events = [*rank_events(0, {}), span("user_annotation", "nccl:all_to_all", 25, 38, **shapes)]
    summary = simulator.trace(write(tmp_path, 0, events)).summary()
    (row,) = summary["collectives"]
    assert (row["kind"], row["size_bytes"], row["waiting_s"]) == ("all_to_all", 1000, 0)
    assert summary["late_rank"] is None
    assert "1 of 2 ranks are missing" in summary["warnings"][0]


def test_collectives_that_differ_between_ranks_are_not_matched(tmp_path):
    write(tmp_path, 0, rank_events(0))
    write(tmp_path, 1, rank_events(1, DESCRIBED | {"In msg nelems": 2000}))
    summary = simulator.trace(tmp_path).summary()
    assert summary["late_rank"] is None and "not matched" in summary["warnings"][0]


@pytest.mark.parametrize(
    ("rank", "choices", "reason"),
    [
        (0, {"name": "again.json.gz"}, "both are rank 0"),
        (1, {"world_size": 4}, "world sizes are 4 and 2"),
        (1, {"shift": 3600e6}, "3,600 s apart"),
    ],
)
def test_ranks_of_different_runs_are_refused(rank, choices, reason, tmp_path):
    write(tmp_path, 0, rank_events(0))
    write(tmp_path, rank, rank_events(rank), **choices)
    assert reason in refusal(tmp_path)


@pytest.mark.parametrize("unzipped", [False, True])
def test_a_file_that_is_cut_short_is_refused(unzipped, tmp_path):
    path = write(tmp_path, 0, rank_events(0))
    raw = gzip.decompress(path.read_bytes()) if unzipped else path.read_bytes()
    path.write_bytes(raw[:-30])
    assert "is cut short" in refusal(path)


@pytest.mark.parametrize(
    ("name", "axis", "kind"),
    [
        ("void deep_ep::intranode::notify_dispatch<8>(int const*)", "ep", "all_to_all"),
        ("void deep_ep::legacy::internode_ll::combine<false, 7168>(void*)", "ep", "all_to_all"),
        ("void deep_ep::elastic::dispatch_impl<true>(ncclDevComm)", "ep", "all_to_all"),
        ("void hybrid_ep::device_sync_kernel(unsigned int*)", "ep", "all_to_all"),
        ("void userbuffers_fp16_sum_inplace_gpu_mc_rs_oop<8>(int)", "tp", "reduce_scatter"),
        ("void userbuffers_fp16_sum_inplace_gpu_rw_ag<4>(int)", "tp", "all_gather"),
        ("kuserbuffers_pushsend(int*, int4*)", "tp", "send_recv"),
        ("void (anonymous namespace)::two_shot_all_reduce_kernel<float>()", "tp", "all_reduce"),
        ("c10d::nvshmem_extension::allToAllV(void*)", "ep", "all_to_all"),
        ("void nvshmemi_signal_wait_until_on_stream_kernel(long*)", "ep", "other"),
        ("mscclKernel_Sum_half_Simple(ncclDevComm*)", "dp", "other"),
        ("rccl_main_kernel(ncclDevComm*)", "dp", "other"),
    ],
)
def test_each_librarys_kernels_are_traffic_on_its_axis(name, axis, kind):
    found = label_of("kernel", name, {}).collective
    assert (found.axis, found.kind) == (axis, kind)


def test_kernels_named_after_a_collective_still_compute():
    for name in ("triton_poi_fused_all_gather_0", "deep_ep::layout::get_dispatch_layout<256>()"):
        assert label_of("kernel", name, {}).shares == (0, 0, 1)
    assert label_of("kernel", "bmm_E4m3_Fp32_t64x8", {}).shares == (1, 0, 0)


def test_an_archive_and_a_bare_array_read_as_their_files_do(tmp_path):
    (folder := tmp_path / "ranks").mkdir()
    paths = [write(folder, rank, rank_events(rank)) for rank in (0, 1)]
    with tarfile.open(archive := tmp_path / "run.tar.gz", "w:gz") as tar:
        tar.add(folder, "../ranks")
    assert simulator.trace(archive).summary()["ranks"] == simulator.trace(folder).summary()["ranks"]
    archive.write_bytes(archive.read_bytes()[:400])
    assert "cut short" in refusal(archive)
    (bare := tmp_path / "bare.json").write_text(json.dumps(rank_events(0)))
    assert simulator.trace(bare).summary()["ranks"] == simulator.trace(paths[0]).summary()["ranks"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "is empty"),
        ("step 1: secret", "is not valid JSON"),
        ('{"traceEvents": ' + "[" * 1000, "is not valid JSON"),
        ('{"traceEvents": []}', "has no GPU kernels"),
        ('{"traceEvents": [3]}', "malformed"),
        (json.dumps({"traceEvents": [span("kernel", GEMM, 5, 9) | {"ts": "x"}]}), "malformed"),
        (json.dumps({"traceEvents": [span("kernel", GEMM, 9, 5)]}), "negative durations"),
    ],
)
def test_what_is_no_trace_is_refused_without_being_quoted(text, reason, tmp_path):
    (tmp_path / "x.json").write_text(text)
    message = refusal(tmp_path / "x.json")
    assert reason in message and "secret" not in message


@pytest.mark.parametrize("piece_bytes", [1, 7, 64])
def test_it_does_not_matter_where_the_pieces_of_a_file_end(piece_bytes, tmp_path, monkeypatch):
    path = write(tmp_path, 0, rank_events(0), base=1.25e18, note='é "]}', on=True)
    whole = simulator.trace(path).summary()
    monkeypatch.setattr(file, "_PIECE_BYTES", piece_bytes)
    assert simulator.trace(path).summary() == whole


def test_a_trace_is_a_result_whose_ranks_keep_their_numbers(tmp_path):
    events = [span("user_annotation", "ProfilerStep#1", 0, 900), *launched(GEMM, 0, 100, 400)]
    result = simulator.trace(write(tmp_path, 5, events, world_size=8))
    assert isinstance(result, simulator.Result) and result.summary()["gpus"] == 8
    (op,) = result.ops([5]).itertuples()
    assert (op.rank, op.name, op.end_s - op.start_s) == (5, GEMM, pytest.approx(300 * US))
    result.write_trace(tmp_path / "perfetto.json")
    written = json.loads((tmp_path / "perfetto.json").read_text())["traceEvents"]
    assert [(x["name"], x["dur"]) for x in written if x["ph"] == "X"] == [(GEMM, 300)]
    with pytest.raises(simulator.ScenarioError, match="there is no rank 0"):
        result.ops([0])
    for unknown in ("links", "critical_path"):
        with pytest.raises(simulator.ScenarioError, match="shows no links"):
            getattr(result, unknown)


def test_a_traces_timeline_draws_no_critical_path(pair):
    assert not any("critical" in x.get_text() for x in pair.plot_timeline().get_legend().texts)


def test_a_late_header_large_ids_and_stray_bytes_in_names_are_read(tmp_path):
    events = [*rank_events(0), span("cpu_op", "ODD", 0, 1, handle=2**64 - 1)]
    text = json.dumps({"traceEvents": events, "distributedInfo": {"rank": 3, "world_size": 4}})
    (tmp_path / "x.json").write_bytes(text.encode("utf-8-sig").replace(b"ODD", b"\x01\xff\n"))
    summary = simulator.trace(tmp_path / "x.json").summary()
    assert (summary["ranks"][0]["rank"], summary["world_size"]) == (3, 4)
    clean = simulator.trace(write(tmp_path, 0, rank_events(0))).summary()
    assert summary["breakdown_s"] == clean["breakdown_s"]


def test_the_limit_holds_after_decompression(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "MAX_TRACE_BYTES", 10**6)
    path = write(tmp_path, 0, rank_events(0), padding=" " * 10**7)
    assert path.stat().st_size < 10**5 and "over the limit" in refusal(path)


def test_no_output_holds_the_header_and_kernel_names_stay_text(tmp_path, capsys):
    odd = "</script><img src=x onerror=alert(1)>$\\frac$\x1b[31m"
    events = [*rank_events(0), *launched(odd, 60, 800, 2000)]
    path = write(tmp_path, 0, events, environment={"TOKEN": "hunter2"})
    with pytest.raises(SystemExit) as caught:
        main(["trace", str(path), "--what-if", "--out", str(tmp_path / "out")])
    printed = capsys.readouterr().out
    assert not caught.value.code and "\x1b" not in printed
    page, summary = ((tmp_path / "out" / n).read_text() for n in ("report.html", "summary.json"))
    assert "hunter2" not in printed + page + summary
    assert "<img src=x" not in page and "&lt;img src=x" in page
    assert json.loads(summary)["kernels"][0]["name"] == odd


def test_a_traces_report_agrees_with_itself_and_marks_the_late_rank(tmp_path, cli):
    name = "gemm_" + "long_" * 30 + "end"
    for rank in (0, 1):
        events = [x | {"name": name} if x["name"] == GEMM else x for x in rank_events(rank)]
        write(tmp_path, rank, events)
    text = cli("trace", tmp_path, "--out", tmp_path / "out").out
    # Rank 0 waits 300 µs for rank 1, whose host is that late, and 10 µs for its own.
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "rank step compute copies host delays network waiting" in lines
    assert "0 800 µs 350 µs 40 µs 10 µs 100 µs 300 µs" in lines
    assert "1 (late) 800 µs 350 µs 40 µs 310 µs 100 µs 0 s" in lines
    assert "host delays 160 µs 20.0%" in lines and "waiting for tp peers 150 µs" in " ".join(lines)
    assert name not in text and name in (tmp_path / "out/report.html").read_text()
    traced = simulator.trace(tmp_path)
    rows = [row for row in timeline_data(traced._outcome)["groups"][0]["rows"] if row["computes"]]
    assert [row["title"] for row in rows] == ["rank 0", "rank 1 (late)"]


def test_tooltips_give_a_traced_rank_its_own_number(tmp_path):
    events = [span("user_annotation", "ProfilerStep#1", 0, 900), *launched(GEMM, 0, 100, 400)]
    result = simulator.trace(write(tmp_path, 5, events, world_size=8))
    (row,) = timeline_data(result._outcome)["groups"][0]["rows"]
    assert row["number"] == 5 and "<img" in result._repr_html_()
