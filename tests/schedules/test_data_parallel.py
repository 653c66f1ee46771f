"""DDP and ZeRO against the closed forms of Rajbhandari et al., 2020 (arXiv:1910.02054)."""

import pytest
from helpers import GB, LLAMA, MS, activations, exactly, ideal, profiled, step_s, summary

import simulator
from simulator.ops import collective


def model_state(figures):
    return sum(figures["memory_bytes"][part] for part in ("parameters", "gradients", "optimizer"))


def collective_s(kind, size, gpus, bandwidth):
    cluster = {"preset": "ideal", "gpus": gpus, "nic_bandwidth": bandwidth}
    return simulator.replay([[collective(kind, size)]] * gpus, cluster).summary()["step_time_s"]


@pytest.mark.parametrize(("bandwidth", "time_s"), [("25GB/s", 0.14), ("12.5GB/s", 0.28)])
def test_all_reducing_2_gb_among_8_ranks(bandwidth, time_s):
    model = {"layers": 1, "profile": {"parameters": 1e9}}
    figures = summary(ideal(model, 8, cluster={"nic_bandwidth": bandwidth}))
    assert figures["step_time_s"] == exactly(time_s)
    assert figures["breakdown_s"]["dp"] == exactly(time_s)


@pytest.mark.parametrize("n", [2, 3, 8, 64])
def test_a_ring_all_reduce_is_a_reduce_scatter_and_an_all_gather(n):
    whole, scatter, gather = (
        collective_s(kind, 2 * GB, n, 25 * GB)
        for kind in ("all_reduce", "reduce_scatter", "all_gather")
    )
    assert whole == exactly(2 * (n - 1) * 2 / (n * 25))
    assert scatter == gather == exactly(whole / 2)


@pytest.mark.parametrize(
    ("parameters", "n", "published_gb"),
    [(7e9, 8, (112, 38.5, 26.25, 14)), (7.5e9, 64, (120, 31.4, 16.6, 1.9))],
)
@pytest.mark.parametrize("zero", range(4))
def test_model_state_of_each_zero_stage(parameters, n, published_gb, zero):
    state = model_state(summary(ideal(profiled(10, parameters=parameters / 10), n, zero=zero)))
    assert state == parameters * (16, 4 + 12 / n, 2 + 14 / n, 16 / n)[zero]
    assert state / GB == pytest.approx(published_gb[zero], abs=0.05)


@pytest.mark.parametrize(
    ("framework", "precision", "zero", "bytes_each"),
    [
        ("megatron", "bf16", 0, 18),
        ("megatron", "bf16", 1, 6 + 12 / 8),
        ("megatron", "fp16", 0, 20),
        ("megatron", "fp16", 1, 4 + 16 / 8),
        ("megatron", "fp32", 0, 16),
        ("megatron", "fp32", 1, 8 + 8 / 8),
        ("pytorch", "bf16", 0, 16),
        ("pytorch", "bf16", 3, 16 / 8),
        ("deepspeed", "bf16", 2, 2 + 18 / 8),
        ("deepspeed", "bf16", 3, 16 / 8),
    ],
)
def test_bytes_a_parameter_are_what_each_framework_documents(
    framework, precision, zero, bytes_each
):
    training = {"framework": framework, "precision": precision}
    scenario = ideal(profiled(4, parameters=2e6), 8, zero=zero, training=training)
    assert model_state(summary(scenario)) == 8e6 * bytes_each


@pytest.mark.parametrize("model", [profiled(3, parameters=30e6), LLAMA], ids=["profile", "llama"])
@pytest.mark.parametrize("n", [2, 3, 8])
@pytest.mark.parametrize(("zero", "volume"), [(0, 2), (1, 2), (2, 2), (3, 3)])
def test_only_zero_3_sends_more_than_ddp(model, n, zero, volume):
    figures = summary(ideal(model, n, zero=zero))
    elements = volume * figures["parameters"] * (n - 1) / n
    assert figures["sent_bytes"] == pytest.approx(
        {"dp": 2 * elements, "tp": 0, "cp": 0, "ep": 0, "pp": 0}
    )


@pytest.mark.parametrize(("zero", "volume"), [(0, 2), (1, 2), (2, 1 + 4), (3, 3 * 4)])
def test_accumulation_repeats_the_traffic_only_of_what_is_sharded(zero, volume):
    figures = summary(ideal(profiled(2, parameters=30e6), 4, microbatches=4, zero=zero))
    assert figures["sent_bytes"]["dp"] == pytest.approx(volume * 120e6 * 3 / 4)


def test_hsdp_shards_within_a_group_and_all_reduces_the_shards_across_groups():
    figures = summary(ideal(profiled(2, parameters=32e6), 12, zero=3, shard_group=4))
    size = 2 * 64e6
    assert model_state(figures) == 16 * 64e6 / 4
    assert figures["sent_bytes"]["dp"] == pytest.approx(3 * size * 3 / 4 + 2 * size / 4 * 2 / 3)


def test_zero_3_fits_nearly_n_times_the_model_and_leaves_activations_alone():
    model = profiled(128, parameters=50e6, saved="1MB")
    ddp, fsdp = (summary(ideal(model, 8, zero=zero)) for zero in (0, 3))
    assert 7.5 < ddp["peak_memory_bytes"] / fsdp["peak_memory_bytes"] < 8
    assert activations(ddp) == 128e6
    assert activations(fsdp) == pytest.approx(128e6, abs=1e6)


def six_layers(transfer_ms, **keys):
    """On two ranks, where gathering or scattering a layer's 50 MB takes `transfer_ms`."""
    cluster = {"nic_bandwidth": 25e6 / (transfer_ms * MS)}
    return ideal(profiled(6, parameters=25e6), 2, cluster=cluster, **keys)


def test_buckets_hide_all_but_the_last_all_reduce():
    assert step_s(six_layers(0.5)) == exactly((18 + 1) * MS)


def test_one_bucket_or_no_overlap_hides_nothing():
    assert step_s(six_layers(0.5, bucket_size="1GB")) == exactly((18 + 6) * MS)
    assert step_s(six_layers(0.5), {"training.overlap.dp": False}) == exactly((18 + 6) * MS)


def test_on_a_slow_link_the_all_reduces_queue_behind_the_first_backward():
    assert step_s(six_layers(5)) == exactly((6 + 2 + 6 * 10) * MS)


def test_prefetching_hides_all_but_the_first_gather_the_turn_and_the_last_scatter():
    assert step_s(six_layers(0.5, zero=3)) == exactly((18 + 3 * 0.5) * MS)


def test_without_overlap_fsdp_pays_for_three_collectives_a_layer():
    scenario = six_layers(0.5, zero=3)
    serial_s = step_s(scenario, {"training.overlap.dp": False})
    assert serial_s == exactly((18 + 18 * 0.5) * MS)
    assert step_s(scenario) < step_s(scenario, {"parallel.prefetch": 0}) <= serial_s


def test_on_a_slow_link_fsdp_runs_at_the_pace_of_the_network():
    assert 18 * 50 * MS < step_s(six_layers(50, zero=3)) < (18 * 50 + 18) * MS


@pytest.mark.parametrize("prefetch", [0, 1, 3])
def test_fsdp_holds_the_current_layer_and_those_that_it_prefetches(prefetch):
    figures = summary(six_layers(0.1, zero=3, prefetch=prefetch))
    gathered, gradients = 1 + prefetch, (1, 2)  # the last layer's gradient may still be in flight
    assert figures["memory_bytes"]["buffers"] in [50e6 * (gathered + n) for n in gradients]


def test_every_step_takes_the_same_time():
    for zero in range(4):
        assert step_s(six_layers(2, zero=zero), {"steps": 3}) == step_s(six_layers(2, zero=zero))
