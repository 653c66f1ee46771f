"""Every setting of every lesson: its sentence, its formula and its cause hold of the figures."""

import re
from itertools import pairwise, product
from statistics import fmean

import numpy as np
import pytest
from pytest import approx

from schedules.generation.lengths import deal
from schedules.post_training.rollouts import responses_of
from simulator.errors import ScenarioError
from simulator.outcome.tables import path_table
from simulator.playground.lessons import LESSONS
from simulator.playground.lessons.common import number, replayed

NUMBER = r"\d[\d,]*(?:\.\d+)?"


def numbers(text):
    """The numbers that stand as words, so not those of 1F1B or H100."""
    return [float(n.replace(",", "")) for n in re.findall(rf"(?<![\w.]){NUMBER}(?!\w)", text)]


def worked(formula):
    """Do a formula's arithmetic as a student would, and check the result that it states."""
    *_, arithmetic, stated = formula.split(" = ")
    arithmetic = re.sub(r"(?<=\d),(?=\d)|(?<=\d)M| (?!min)[A-Za-z][\w/-]*", "", arithmetic)
    value = eval(arithmetic.translate(str.maketrans("×÷−", "*/-")), {"min": min})
    value *= 100 if stated.endswith("%") else 1
    assert numbers(stated) == [approx(value, rel=0.005, abs=0.05)], formula
    return value


def shown(value):
    return approx(value, rel=0.005, abs=0.051)


class Setting:
    """One run, with its times in ms, and what the lesson says of it."""

    def __init__(self, lesson, values):
        self.outcome = outcome = replayed(lesson, values)
        self.formula, self.simulated, self.agrees, self.why = lesson.explain(values, outcome)
        self.step = 1000 * outcome.step_time_s
        self.times = {name: 1000 * time_s for name, time_s in outcome.mean_breakdown_s.items()}
        self.textbook = worked(self.formula)
        assert outcome.warnings == [], values
        assert len(self.formula + self.simulated) <= 84 and len(self.why) <= 108, (
            values
        )  # a line each

    def sets_beside(self, figure):
        """Check that this is the figure shown, and that it agrees only if it is the formula's."""
        assert numbers(self.simulated)[0] == shown(figure), self.formula
        assert self.agrees == (figure == approx(self.textbook, abs=0.02)), self.formula

    def traffic(self, axis):
        return 1000 * self.outcome.mean_overlap_s[axis]["traffic_s"]


def options(name):
    return [list(control.options) for control in LESSONS[name].controls]


def walk(name, **fixed):
    """Every setting by its values, in the controls' order. A refused one gives its problem."""
    lesson, settings = LESSONS[name], {}
    names = [control.name for control in lesson.controls]
    for values in product(*(fixed.get(n, each) for n, each in zip(names, options(name)))):
        try:
            settings[values] = Setting(lesson, dict(zip(names, values)))
        except ScenarioError as error:
            (settings[values],) = error.problems
    return settings


def test_every_lesson_is_walked_here_and_defines_exposed_traffic():
    for name, lesson in LESSONS.items():
        assert f"test_{name}" in globals()
        assert "exposed while a GPU waits" in lesson.look_for


@pytest.mark.parametrize("ranks", options("bubbles")[1])
def test_bubbles(ranks):
    every, p = walk("bubbles", stages=[ranks]), int(ranks)
    shares = {}
    for (count, _, sent, schedule), run in every.items():
        m = int(count)
        needs = {"Interleaved": p, "DualPipe": np.inf if p % 2 else 2 * p}.get(schedule, 1)
        assert isinstance(run, Setting) == (m >= needs)
        if m < needs:
            is_odd = needs == np.inf
            assert run.key == ("parallel.pp" if is_odd else "batch.global")
            assert "even number" in run.cause if is_odd else numbers(run.cause) == [p, needs]
            continue
        unsent, gpipe = (every[count, ranks, "Nothing", name] for name in (schedule, "GPipe"))
        share, peak = 100 * run.times["bubble"] / run.step, run.outcome.fullest.peak
        shares.setdefault((schedule, sent), []).append(share)
        assert numbers(run.simulated)[0] == shown(share)
        gaps = unsent.step - run.times["compute"] / (1 - run.textbook / 100)
        assert run.agrees == (gaps < 1e-3 and run.step == unsent.step)
        assert peak.parameters == 960e6 / p * (2 if schedule == "DualPipe" else 1)
        assert ("two copies" in run.why) == (schedule == "DualPipe" and sent != "Nothing")
        if not run.agrees:
            lost = [gaps] * (gaps > 1e-3)
            lost += [run.step - unsent.step, number(sent) / 25] * (sent != "Nothing")
            assert numbers(run.why) == [shown(each) for each in lost] and min(lost) > 0
            # More microbatches are the cure for gaps that too few cannot fill.
            assert every["24", ranks, "Nothing", schedule].agrees
            continue
        assert share == approx(run.textbook)
        idle = {"Naive": m, "Interleaved": 1 / 2, "ZB-H1": 1 / 3, "ZB-V": 1 / 6}.get(schedule, 1)
        if schedule == "DualPipe":
            assert numbers(run.why) == [shown(peak.parameters / 1e6)]
        else:
            assert run.times["bubble"] == approx(idle * gpipe.times["bubble"])
        if held := {"GPipe": m, "1F1B": min(m, p)}.get(schedule):
            assert peak.activations == held * 6e9 / p
            assert numbers(run.why)[0] * (1e9 if " GB" in run.why else 1e6) == approx(
                peak.activations, abs=5.1e7
            )
    for (schedule, sent), series in shares.items():
        if schedule == "Naive" or not series[0]:
            assert series == approx(series[:1] * len(series))
        else:
            assert all(a > b for a, b in pairwise(series)), (schedule, sent, series)


def test_buckets():
    every = walk("buckets")
    for (bucket, network, overlap), run in every.items():
        count, rate = 400 / number(bucket), number(network)
        fills, takes = 32 / count, 600 / count / rate
        run.sets_beside(run.times["dp"])
        if "nothing hides" in run.why:
            assert run.times["dp"] == approx(run.traffic("dp")) == approx(600 / rate)
            assert overlap == "Off" or count == 1
        else:
            assert numbers(run.why) == [shown(fills), shown(takes)]
            assert ("queue" in run.why) == (takes > fills) != run.agrees
            assert run.times["dp"] == approx(takes + (count - 1) * max(takes - fills, 0))
            assert run.step < every[f"{2 * number(bucket):g} MB", network, overlap].step


def test_zero():
    every = walk("zero")
    for (stage, gpus, network), run in every.items():
        whole, peak = every["0", gpus, network].outcome, run.outcome.fullest.peak
        for first, name in enumerate(("optimizer", "gradients", "parameters"), start=1):
            shards = int(gpus) if int(stage) >= first else 1
            assert getattr(peak, name) == getattr(whole.fullest.peak, name) / shards
        sent = run.outcome.mean_sent_bytes["dp"]
        assert sent == approx(whole.mean_sent_bytes["dp"] * (1.5 if stage == "3" else 1))
        state = peak.parameters + peak.gradients + peak.optimizer
        run.sets_beside(state / 1e6)
        stated, *_, rest = numbers(run.why)
        textbook = worked(re.search(r"against (.* MB)\. ", run.why)[1])
        assert run.agrees and stated == approx(sent / 1e6) == textbook
        assert rest == approx((sum(peak) - state) / 1e6)


def payload_rate(run, cable, steps=np.inf):
    """GB/s after headers, and after the copy of a GPU's own share in a ring of so many steps."""
    cluster = run.outcome.setup.hardware.described
    link, copy = getattr(cluster, cable), cluster.gpu.collectives.local_copy
    return link.bandwidth * link.efficiency / (1 + copy / steps) / 1e9


def test_tensor():
    every = walk("tensor")
    for (degree, node, network, overlap), run in every.items():
        tp, inside, traffic = int(degree), every[degree, "16", network, overlap], run.traffic("tp")
        assert numbers(run.simulated) == [shown(traffic)]
        assert run.outcome.fits and run.times["dp"] == 0 and run.agrees == (tp == 1)
        assert run.outcome.setup.job.global_batch == run.outcome.gpus == tp
        if tp == 1:
            assert traffic == run.textbook == 0
            continue
        crosses, sent_mb = tp > int(node), run.outcome.mean_sent_bytes["tp"] / 1e6
        delivered, rate = numbers(run.why)[crosses : crosses + 2]
        assert sent_mb / rate == approx(run.textbook, rel=0.005)
        assert delivered == approx(sent_mb / traffic, abs=0.7)
        limit = payload_rate(run, "scale_up", tp - 1)
        if crosses:
            limit = int(node) * payload_rate(run, "nic")
        assert 0.88 * limit < delivered < limit + 0.5  # latency takes the rest
        if not crosses:
            assert run.step == approx(inside.step, rel=0.001)
        elif "costs nothing" in run.why:
            assert run.step <= inside.step and limit > payload_rate(run, "scale_up")
        else:
            assert numbers(run.why)[-1] == shown(traffic / inside.traffic("tp")) and rate <= 200
            assert run.times["tp"] > 1.5 * inside.times["tp"] and run.step > 1.1 * inside.step
        assert overlap == "Off" or run.step < every[degree, node, network, "Off"].step


def test_experts():
    every = walk("experts")
    for (overlap, network, degree), run in every.items():
        apart, ep = every["Off", network, degree], int(degree)
        assert run.outcome.fits and not run.agrees
        if overlap == "Off":
            run.sets_beside(run.times["ep"])
            delivered, rate = numbers(run.why)
            away = 8 / 15 if ep == 16 else 1
            assert run.textbook == shown(run.outcome.mean_sent_bytes["ep"] * away / rate / 1e6)
            assert delivered / rate == approx(run.textbook / run.times["ep"], rel=0.01)
            limit = payload_rate(run, "nic") if ep == 16 else payload_rate(run, "scale_up", ep - 1)
            assert 0.85 * limit < delivered < limit
            continue
        hides, lent, sms, adds = numbers(run.why)
        saving = apart.step - run.step
        assert run.textbook == shown(0.75 * min(apart.times["ep"], apart.times["compute"]))
        assert hides == shown(1000 * run.outcome.mean_overlap_s["ep"]["hidden_s"])
        assert adds == approx(0.75 * apart.times["compute"] * lent / (sms - lent), rel=0.01)
        assert hides - adds == approx(saving, abs=0.6)
        assert numbers(run.simulated) == [shown(abs(saving))]
        assert (saving < 0) == ("slower" in run.simulated) == ("loss" in run.why) == (ep <= 8)


def test_faults():
    every = walk("faults")
    for (gpu, _, layout), run in every.items():
        run.sets_beside(run.step)
        _, takes, ready = numbers(run.why)
        assert ("queue" in run.why) == (takes > ready) != run.agrees
        # Each of the seven transfers after the first adds what the link falls behind by.
        behind = 7 * max(takes - ready, 0)
        if layout == "Pipeline":
            behind += 7 * max(takes - 2 * ready, 0)  # a backward takes twice as long
        assert run.step == approx(run.textbook + behind, abs=0.1)
        assert run.step >= 48 * number(gpu, 1)  # all four wait for the slow GPU's 48 ms of work
        assert not run.agrees or run.step < 1.15 * every[gpu, "100%", layout].step
        assert run.agrees or run.step > 8 * takes


def test_sites():
    every = walk("sites")
    for (delay, link, count, schedule), run in every.items():
        run.sets_beside(run.step)
        crossing = number(delay) + 50 / number(link)
        alone, crossings, stated, norm, _ = numbers(run.formula)
        assert stated == shown(crossing) and run.step >= run.textbook - 1e-3
        assert norm == 4 * number(delay)
        path = path_table(run.outcome).query("name != 'gradient norm'")
        path = path[path.end_s > path.start_s]
        is_send = (path.cause == "pp").to_numpy()
        waits = 1000 * (path.end_s - path.start_s)[is_send].sum()
        site_to_site = run.outcome.links.bytes_by_axis.sum(axis=1)
        assert crossings == (6 if schedule == "Interleaved" else 2)
        assert site_to_site[run.outcome.links.busiest] == approx(25e6 * crossings * int(count))
        if run.agrees:
            assert run.step - alone - norm == approx(numbers(run.why)[0] * crossing)
        else:
            assert numbers(run.why)[0] == shown(waits) and waits > crossings * crossing
        if "queue" in run.why:  # one crossing waits for the one before it
            assert crossing > numbers(run.why)[1] and (is_send[1:] & is_send[:-1]).any()
        if schedule == "GPipe":
            assert run.agrees == (crossing <= 12)
        if schedule == "1F1B":  # every four microbatches wait for a crossing in each direction
            assert "round trip" in run.why and waits >= int(count) / 2 * crossing


def test_hashing():
    every = walk("hashing")
    for (pairs, _, routing, ring), run in every.items():
        run.sets_beside(run.times["dp"])
        assert run.agrees == (routing == "Sprayed" or ring == "Leaf by leaf")
        if not run.agrees:
            most, flows, spines, times = numbers(run.why)
            assert flows == 4 * int(pairs) and times == shown(most / flows * spines)
            assert run.times["dp"] == approx(run.textbook * most / flows * spines)
    counts, seeds, *_ = options("hashing")
    means = [fmean(every[n, seed, "Hashed", "To and fro"].step for seed in seeds) for n in counts]
    assert all(a > b for a, b in pairwise(means))


def test_tail():
    every, times_s = walk("tail"), []
    for run in every.values():
        lengths, generation_s = responses_of(run.outcome.setup.job), run.outcome.phases_s
        writers, each = map(int, numbers(run.why))
        assert fmean(lengths) == approx(500, abs=1) and writers * each == 64 and run.outcome.fits
        assert run.textbook == shown(100 - 100 * fmean(lengths) / max(lengths))
        # The formula, with each GPU's longest response in place of each response, is the figure.
        longest = [max(own) for own in deal(lengths, writers)]
        idle = 100 - 100 * fmean(longest) / max(lengths)
        assert numbers(run.simulated) == [approx(idle, abs=2)]
        assert not run.agrees and idle < run.textbook
        times_s.append(generation_s["generation"])
    by_cap = np.reshape(times_s, [len(values) for values in options("tail")])
    assert (by_cap[1:] > 1.1 * by_cap[:-1]).all()
    assert (by_cap[:, 1:] > 0.8 * by_cap[:, :-1]).all()
