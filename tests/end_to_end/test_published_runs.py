"""The shipped scenarios against the step times that their authors published."""

from functools import cache

import pytest
from helpers import summary

from simulator.scenario.read.source import shipped
from simulator.scenario.resolve.setup import prepare

shipped_summary = cache(summary)


@pytest.mark.parametrize(
    ("name", "published_s", "tolerance"),
    [
        ("gpt3-175b", 13.75, 0.10),  # arXiv:2205.05198, table 5, as are the next two
        ("mt-nlg-530b", 37.83, 0.10),
        ("gpt-1t", 71.49, 0.10),
        ("deepseek-v3", 19.9, 0.15),  # arXiv:2505.09343
        ("mistral-7b-lora", 4.93, 0.10),  # each of the rest names its source
        ("llama3-8b-torchtitan", 2.46, 0.15),
        ("deepseek-v3-gb200", 15.63, 0.15),
    ],
)
def test_step_times_are_near_the_published_ones(name, published_s, tolerance):
    figures = shipped_summary(name)
    assert figures["step_time_s"] == pytest.approx(published_s, rel=tolerance)
    assert figures["fits"]


def test_under_1f1b_deepseek_v3_is_slower_and_its_all_to_alls_are_exposed():
    dual, plain = (
        shipped_summary("deepseek-v3"),
        summary("deepseek-v3", {"parallel.schedule": "1f1b"}),
    )
    assert plain["step_time_s"] > 1.2 * dual["step_time_s"]
    assert plain["breakdown_s"]["ep"] > 2 * dual["breakdown_s"]["ep"]


@pytest.mark.parametrize("name", shipped())
def test_shipped_scenarios_load_without_warnings(name):
    assert prepare(name).warnings == []
