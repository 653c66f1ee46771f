"""Generation against closed forms, a token-by-token scheduler and measured decoding times."""

from collections import Counter
from functools import cache
from random import Random
from statistics import mean, median

import numpy as np
import pytest

from benchmarks import decode
from schedules.documents import Documents
from schedules.generation.batching import Continuous, Limits
from schedules.generation.cache import ModelCache
from schedules.generation.generator import Generator
from schedules.generation.lengths import deal, response_lengths
from schedules.generation.replica import generate
from schedules.kernels import Gemm
from schedules.ops import Instruction, Passes, Program, Transfer, Workload
from schedules.parts import Cache
from simulator.engine.inputs import Conditions, Placed
from simulator.scenario.resolve.setup import prepare
from simulator.simulation.placed import run_jobs

LLAMA_WEIGHTS, LLAMA_TABLE = 8_030_261_248, 128_256 * 4096


@cache
def setup_of(model, preset="dgx-h100"):
    batch = {"seq_len": 4096, "global": 16}
    return prepare({"model": model, "cluster": {"preset": preset, "gpus": 16}, "batch": batch})


def generator_of(model, **keys):
    return Generator(setup_of(model).job, **keys)


def passes_of(generated):
    return [op for op in generated.ops if isinstance(op, Passes)]


@pytest.mark.parametrize(("wanted", "cap"), [(300, 512), (1000, 20_000), (511, 512), (3, 64)])
def test_an_assumed_tail_keeps_the_mean_under_the_cap(wanted, cap):
    lengths = response_lengths(wanted, 512, cap)
    assert mean(lengths) == pytest.approx(wanted, rel=0.01)
    assert 1 <= min(lengths) < wanted < max(lengths) <= cap


def test_samples_of_a_prompt_share_half_of_the_variance_of_an_assumed_tail():
    lengths = response_lengths(1000, 4000, 10**6, samples_per_prompt=2)
    assert sorted(lengths) == sorted(response_lengths(1000, 4000, 10**6))
    assert np.corrcoef(np.log(lengths).reshape(-1, 2).T)[0, 1] == pytest.approx(0.5, abs=0.05)


def test_given_lengths_are_cut_and_all_dealt():
    lengths = response_lengths(Documents(np.array([10, 900])), 10, 500)
    assert Counter(lengths) == {10: 5, 500: 5} and response_lengths(None, 2, 7) == (7, 7)
    shares = deal(lengths, 4)
    assert sum(shares, ()) == lengths and {*map(len, shares)} == {2, 3}


@pytest.mark.parametrize(
    ("model", "tp", "size_bytes"),
    [
        ("llama3.1-70b", 1, 8192 * 80 * 2 * 8 * 128 * 2),
        ("llama3.1-70b", 16, 8192 * 80 * 2 * 1 * 128 * 2),  # no less than one head
        ("deepseek-v3", 8, 8192 * 61 * (512 + 64) * 2),  # the latent, whole on each rank
        ("gpt-oss-20b", 1, (8192 + 128) * 12 * 2 * 8 * 64 * 2),  # half the layers have a window
        ("qwen3-next-80b-a3b", 1, 8192 * 12 * 2 * 2 * 256 * 2 + 36 * 32 * 128 * 128 * 2),
    ],
)
def test_the_cache_of_a_sequence(model, tp, size_bytes):
    assert generator_of(model, tp=tp).cache.of_sequence(8192).held_bytes == size_bytes


def test_fp8_halves_the_layers_weights_but_not_the_tables():
    assert generator_of("llama3.1-8b").weight_bytes == 2 * LLAMA_WEIGHTS
    in_fp8 = generator_of("llama3.1-8b", precision="fp8").weight_bytes
    assert in_fp8 == pytest.approx(LLAMA_WEIGHTS + 2 * LLAMA_TABLE, rel=1e-4)


@pytest.mark.parametrize(("tp", "ep"), [(1, 1), (4, 1), (4, 2), (4, 4), (2, 8)])
def test_every_layout_does_the_experts_work_once(tp, ep):
    generator = generator_of("mixtral-8x7b", tp=tp, ep=ep)
    kernels = generator.layers(generator.padded(256)).kernels
    flops = sum(n * k.flops for k, n in kernels if isinstance(k, Gemm) and k.of_experts)
    assert flops * generator.gpus == pytest.approx(256 * 2 * 32 * 2 * 3 * 4096 * 14336)


def test_a_pass_reads_only_the_experts_that_its_tokens_choose():
    generator, random = generator_of("qwen3-30b-a3b"), Random(0)
    for tokens in (1, 16):
        gemm = next(k for k, _ in generator.layers(tokens).kernels if getattr(k, "of_experts", 0))
        draws = [[random.sample(range(128), 8) for _ in range(tokens)] for _ in range(200)]
        assert gemm.batch == pytest.approx(mean(len(np.unique(x)) for x in draws), rel=0.02)


def token_by_token(prompt_len, responses, sequences, slots, window):
    """The batch and the tokens read in each pass, where a cache has this many slots."""
    waiting, running, passes = [[prompt_len, prompt_len + n] for n in responses], [], []

    def held(batch, more=0):
        return sum(min(tokens + more, window or tokens + more) for tokens, _ in batch)

    while waiting or running:
        while held(running) > slots and len(running) > 1:
            waiting.insert(0, running.pop())
        passes.append((len(running), held(running)))
        while waiting and len(running) < sequences:
            if running and held([*running, waiting[0]], 1) > slots:
                break
            running.append(waiting.pop(0))
        running = [[tokens + 1, last] for tokens, last in running if tokens + 1 < last]
    return passes


@pytest.mark.parametrize("seed", range(40))
def test_stretches_add_up_to_a_token_by_token_schedule(seed):
    random = Random(seed)
    responses = [random.randint(1, 60) for _ in range(random.randint(1, 30))]
    sequences, slots = random.randint(1, 12), random.randint(50, 400)
    prompt_len, window = random.randint(1, 20), random.choice([0, 30])
    caches = ModelCache(Counter([Cache(token_bytes=1, window=window)]))
    stretches = list(Continuous(caches, Limits(sequences, 10**6, slots), prompt_len, responses, 1))
    expected = token_by_token(prompt_len, responses, sequences, slots, window)
    assert [s.decoding for s in stretches for _ in range(s.passes)] == [n for n, _ in expected]
    assert sum(s.load.read_bytes for s in stretches) == sum(read for _, read in expected)


def test_samples_share_their_prompt_which_is_read_in_chunks():
    caches = ModelCache(Counter([Cache(token_bytes=1)]))
    stretches = list(Continuous(caches, Limits(64, 256, 10**6), 1000, [50] * 8, 4))
    assert max(each.prompt_tokens + each.decoding for each in stretches) == 256
    assert sum(each.prompt_tokens for each in stretches) == 2 * 1000 + 6  # each reads a last token
    assert 2 * 1000 + 8 * 40 < max(each.load.held_bytes for each in stretches) < 2 * 1000 + 8 * 50


@pytest.mark.parametrize("engine", ["vllm", "transformers"])
def test_the_longest_response_ends_generation(engine):
    responses = [700, 3, 40, 41, 500]
    generated = generate(generator_of("llama3.1-8b", engine=engine), 70e9, 100, responses)
    assert sum(op.passes for op in passes_of(generated)) == 700
    drawn = sum(responses) if engine == "vllm" else 5 * 700  # generate() pads
    assert sum(op.tokens for op in passes_of(generated)) == drawn
    assert generated.ops[0].takes == generated.ops[-1].frees


def test_a_small_cache_takes_more_passes_within_its_budget():
    generator = generator_of("llama3.1-8b")
    budget_bytes = generator.least_bytes(4 * 600)  # four whole sequences
    generated = generate(generator, budget_bytes, 100, [500] * 16)
    held_bytes = generator.weight_bytes + generated.cache_bytes + generated.workspace_bytes
    assert held_bytes == budget_bytes
    assert 2 * 500 < sum(op.passes for op in passes_of(generated)) <= 4 * 500


def test_an_ideal_gpu_takes_the_time_of_the_flops():
    setup = setup_of("llama3.1-8b", "ideal")
    ops = generate(Generator(setup.job), np.inf, 200, [100, 30]).ops
    matrices = LLAMA_WEIGHTS - 2 * LLAMA_TABLE - 65 * 4096
    pairs = 2 * 200**2 / 2 + sum(range(201, 300)) + sum(range(201, 230))
    flops = 2 * matrices * (400 + 128) + 2 * LLAMA_TABLE * 130 + 4 * 32 * 4096 * pairs
    assert sum(map(setup.cost_model.op_s, ops)) == pytest.approx(flops / 100e12, rel=1e-4)


def test_each_layer_of_each_token_sums_twice():
    ops = generate(generator_of("llama3.1-8b", tp=2), 70e9, 64, [100]).ops
    sums = [op for op in ops if isinstance(op, Transfer) and op.kind == "all_reduce"]
    assert sum(op.times for op in sums) == 100 * (2 * 32 + 1)  # with the embedding's
    assert sum(op.size_bytes for op in sums) == (64 + 99) * 65 * 4096 * 2


@pytest.mark.parametrize("gpus", [8, 16])
def test_a_repeated_transfer_takes_as_long_as_its_parts(gpus):
    ranks, router = np.arange(gpus), setup_of("llama3.1-8b").hardware.router()

    def end_ns(count, times):
        keys = {"name": "sum", "kind": "all_reduce", "role": "tp", "axis": "tp"}
        op = Transfer(**keys, size_bytes=times * 2**18, times=times)
        workload = Workload((Program((Instruction(op),) * count),), 0 * ranks, {"tp": ranks[None]})
        return run_jobs(router, [Placed(workload, ranks)], Conditions()).end_ns

    assert end_ns(1, 50) == pytest.approx(end_ns(50, 1), rel=1e-3)


def test_measured_decoding_times():
    errors = [abs(decode.predicted_s(row) / decode.measured_s(row) - 1) for row in decode.rows()]
    assert median(errors) < 0.15
