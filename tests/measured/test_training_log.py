import gzip
from datetime import timedelta
from pathlib import Path

import pytest

from simulator.errors import ScenarioError
from simulator.measured.kinds import kind_of
from simulator.measured.training_log import read_log, read_log_of
from simulator.scenario.resolve.setup import prepare

DATA = Path(__file__).parents[1] / "data"


def megatron(times_ms, batch=64):
    return "".join(
        f"n2:  iteration {n:8}/     90 | consumed samples: {n * batch} | elapsed time per "
        f"iteration (ms): {ms} | global batch size: {batch:5} | lm loss: 1.1E+01 |\n"
        for n, ms in enumerate(times_ms, 1)
    )


def titan(step, stamp=""):
    return (
        f"[rank0]:[titan] {stamp} - root - INFO - \x1b[31mstep: {step:2}  \x1b[32mloss: 9.1  "
        f"\x1b[36mmemory: 40.50GiB(51.2%)  \x1b[34mtps: {'4,096' if step > 1 else 100}  mfu: 3%\n"
    )


def bar(step, total, elapsed, rate):
    return f"\r {100 * step // total:2}%|##    | {step}/{total} [{elapsed}<00:10, {rate}]"


@pytest.fixture
def written(tmp_path):
    def write(text, encoding="utf-8"):
        (path := tmp_path / "file").write_text(text, encoding)
        return path

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_megatron_without_warm_up_outliers_or_its_environment(written, encoding):
    memory = "(MB) | allocated: 5.0 | max allocated: {} | reserved: 7.0 | max reserved: 4096.0\n"
    text = "TOKEN=sécret\n" + megatron([9000, 990, 1010, 5000, 1000])
    log = read_log(written(text + memory.format(2048.0) + memory.format(1024.0), encoding))
    assert (log.format, log.step_time_s, log.steps) == ("megatron", pytest.approx(1), 3)
    assert (log.peak_memory_bytes, log.reserved_memory_bytes) == (2**31, 2**32)
    assert "cret" not in repr(log)


def test_the_last_of_two_runs_counts_and_another_batch_is_noted(written):
    log = read_log(written(megatron([500] * 9) + megatron([900, 700, 700])), None, 32)
    assert log.step_time_s == pytest.approx(0.7)
    assert "64 sequences a step, but the scenario has 32" in log.notes[-1]


def test_torchtitan_by_its_clock_over_midnight_with_ranks_repeating(written):
    stamps = {1: "01 23:59:30,000", 10: "01 23:59:52,500", 20: "02 00:00:17,500"}
    log = read_log(written("".join(2 * titan(n, f"2026-01-{at}") for n, at in stamps.items())))
    assert (log.format, log.step_time_s) == ("torchtitan", pytest.approx(2.5))
    assert (log.peak_memory_bytes, log.reserved_memory_bytes) == (None, 40.5 * 2**30)


def test_a_rate_needs_the_scenario(written):
    path = written(titan(1) + titan(2) + titan(3))
    with pytest.raises(ScenarioError, match="no times"):
        read_log(path)
    batch = {"global": 64, "micro": 4, "seq_len": 1024}
    cluster = {"preset": "dgx-a100", "gpus": 8}
    setup = prepare({"model": "gpt2", "cluster": cluster, "batch": batch, "parallel": {"tp": 2}})
    assert read_log_of(path, setup).step_time_s == pytest.approx(64 * 1024 / 8 / 4096)


def test_trainer_by_its_clock_then_its_bar_then_its_final_rate(written):
    final = "\n{'train_runtime': 99.0, 'train_steps_per_second': 0.25}\n"
    evaluation = "".join(bar(n, 50, "00:01", "40.0it/s") for n in range(1, 51))
    bars = {n: bar(n, 20, f"00:{20 + n}", " 3.20s/it") for n in (5, 10, 15, 20)}
    clocked = "".join(
        f"{drawn}\n{{'loss': 2.5, 'train_runtime': {20 + 3.0 * n}}}\n{drawn}"
        for n, drawn in bars.items()
    )
    for text, step_s in ((clocked, 3), ("".join(bars.values()) + evaluation, 3.2), ("", 4)):
        log = read_log(written(text + final))
        assert (log.format, log.step_time_s) == ("transformers", pytest.approx(step_s))


@pytest.mark.parametrize("name", ["trainer", "trl"])
@pytest.mark.parametrize("share", [1, 0.5], ids=["finished", "stopped"])
def test_real_logs_give_the_step_that_the_run_slept_for(written, name, share):
    """transformers 5.27.1 and TRL 1.21.0 wrote these. Each step slept 0.4 s, but the first 3 s.

    A 1.8 s evaluation, with as many batches as the run has steps, followed every fourth step.
    """
    text = gzip.decompress((DATA / f"{name}.log.gz").read_bytes()).decode()
    log = read_log(written(text[: int(len(text) * share)]))
    assert log.step_time_s == pytest.approx(0.41, rel=0.04)


def test_a_slow_loading_bar_is_not_training(written):
    def loading(label):
        return "".join(f"\r{label}: {bar(n, 4, f'0{n}:00', '60.00s/it')[1:]}" for n in range(1, 5))

    steps = "".join(bar(n, 900, f"00:{5 * n:02}", "5.00s/it") for n in range(1, 5))
    for label in ("Loading checkpoint shards", "Quantizing"):
        text = loading(label) + steps + "\n{'loss': '1.2'}\n"
        assert read_log(written(text)).step_time_s == pytest.approx(5)
        with pytest.raises(ScenarioError, match="no loss shows"):
            read_log(written(loading(label)))


def test_llama_factory_without_its_first_steps_or_evaluations(written):
    line = '{{"current_steps": {}, "total_steps": 99, "{}": 1.0, "elapsed_time": "{}"}}\n'.format
    text = "".join(
        line(5 * n, "loss", timedelta(seconds=86300 + 70 * n))
        + line(5 * n, "eval_loss", timedelta(seconds=86350 + 70 * n))
        for n in range(1, 5)
    )
    assert (kind_of(path := written(text)), read_log(path).step_time_s) == ("log", 4)


def test_swift_by_a_clock_of_whole_seconds(written):
    text = "".join(
        f"{{'loss': '1.1', 'global_step/max_steps': '{n}/80', 'memory(GiB)': '{n}', "
        f"'elapsed_time': '{(50 + 3 * n // 2) // 60}m {(50 + 3 * n // 2) % 60}s'}}\n"
        for n in range(1, 22)
    )
    log = read_log(written(text))
    assert (log.step_time_s, log.reserved_memory_bytes) == (1.5, 21 * 2**30)


def test_bridge_reports_memory_in_decimal_gigabytes(written):
    memory = "memory (GB) | mem-max-allocated-gigabytes: 12.5 | mem-max-reserved-gigabytes: 14\n"
    log = read_log(written(megatron([900, 700]) + memory))
    assert (log.peak_memory_bytes, log.reserved_memory_bytes) == (12.5e9, 14e9)


def test_the_first_step_alone_is_refused(written):
    with pytest.raises(ScenarioError, match="after the first step"):
        read_log(written(megatron([9000])))


def test_a_log_without_steps_is_refused(written):
    with pytest.raises(ScenarioError, match="has no step time"):
        read_log(written("using world size: 8\nCUDA out of memory\n"))


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ('{"schemaVersion": 1,\n "traceEvents": [', "trace"),
        ("noise\n" * 20_000 + " 0: # nThread 1 nGpus 1\n", "nccl-tests"),
        (megatron([1]), "log"),
        (titan(1), "log"),
        ("id,measured.step_time,notes\na,1s,from train_runtime\n", "table"),
        ("", "table"),
    ],
    ids=range(6),
)
def test_kinds_go_by_content(written, text, kind):
    assert kind_of(written(text)) == kind


def test_folders_and_gzip_files_are_traces(tmp_path):
    (tmp_path / "rank0").write_bytes(gzip.compress(b"{}"))
    assert kind_of(tmp_path) == kind_of(tmp_path / "rank0") == "trace"
