"""How rounds are laid out, on a fake clock."""

import functools
import itertools
import math
import random
import statistics

import pytest
from measure.fakes import FakeTimer

from floorline.measure import timing
from floorline.measure.timers import Step


def steady(timer, us):
    return Step(lambda: timer.spend(us))


def medians(series):
    return [statistics.median(each.samples) for each in series]


def test_drift_hits_all_candidates_alike():
    timer, calls = FakeTimer(), itertools.count()
    twins = [Step(lambda: timer.spend(10 + 0.025 * next(calls))) for _ in range(2)]  # 60% slower by the end
    first, second = medians(timing.interleave(timer, twins, [10, 10], "cold", 0))
    assert first == pytest.approx(second, rel=0.005)


def test_a_kernel_that_is_slow_for_several_calls_after_a_rival_gets_its_time_alone():
    timer, history = FakeTimer(), []

    def call(name):
        timer.spend(14 if history[-8:] == [name] * 8 else 17)
        history.append(name)

    steps = [Step(functools.partial(call, name)) for name in "abc"]
    assert [set(each.samples) for each in timing.interleave(timer, steps, [14] * 3, "cold", 0)] == [{14}] * 3


@pytest.mark.parametrize(("mode", "flushed"), [("cold", True), ("warm", False), ("sustained", False)])
def test_only_cold_calls_follow_a_flush(mode, flushed):
    timer = FakeTimer()
    timing.interleave(timer, [steady(timer, 5000)], [5000], mode, 0)
    assert {flush for _, flush in timer.runs} == {flushed}


@pytest.mark.parametrize(
    ("us_of_call", "patience_s", "settled_us", "most_calls"),
    [
        (lambda n: 50_000 if n < 12 else 40, 2, 40, 50),
        (lambda n: max(100, 10**6 * 0.7**n), 3, 100, 60),
        (lambda n: 500_000, 0.025, 500_000, 2),
    ],
    ids=["a step", "a slope", "a long kernel"],
)
def test_a_warm_up_lasts_until_the_time_has_settled(us_of_call, patience_s, settled_us, most_calls):
    timer, calls = FakeTimer(), itertools.count()
    found = timing.settle(timer, Step(lambda: timer.spend(us_of_call(next(calls)))), patience_s)
    assert found == pytest.approx(settled_us) and next(calls) <= most_calls


def test_rounds_from_before_a_kernel_settled_are_dropped():
    timer, calls = FakeTimer(), itertools.count()
    late = Step(lambda: timer.spend(400 if next(calls) < 60 else 100))
    series = timing.interleave(timer, [late, steady(timer, 400)], [400, 400], "cold", 0)
    assert [each.samples for each in series] == [[100] * 60, [400] * 100]


def test_restoring_state_is_not_timed():
    timer, state = FakeTimer(), []
    step = Step(lambda: timer.spend(7 if state.pop() else 0), reset=lambda: (timer.spend(1000), state.append(True)))
    assert set(timing.interleave(timer, [step], [7], "cold", 0)[0].samples) == {7}


@pytest.mark.parametrize("mode", ["cold", "warm"])
def test_a_short_call_is_not_slowed_by_the_rival_before_it(mode):
    timer, last = FakeTimer(), [None]

    def candidate(name):
        def call():
            timer.spend(3 if last[0] == name else 30)
            last[0] = name

        return Step(call)

    series = timing.interleave(timer, [candidate("a"), candidate("b")], [3, 3], mode, 0)
    assert [set(each.samples) for each in series] == [{3}, {3}]


def test_rounds_stop_when_the_median_is_known_or_the_budget_is_spent(monkeypatch):
    def rounds(spread):
        timer, rng = FakeTimer(), random.Random(0)
        monkeypatch.setattr(timing, "perf_counter", lambda: len(timer.runs))
        timing.interleave(timer, [Step(lambda: timer.spend(100 + spread * rng.random()))], [100], "cold", 12)
        return len(timer.runs)

    assert (rounds(0.1), rounds(90)) == (timing.MIN_ROUNDS, 12)


@pytest.mark.parametrize("mode", ["cold", "sustained"])
def test_one_call_that_left_no_trace_is_noticed(mode):
    timer, calls = FakeTimer(), itertools.count()
    missed = Step(lambda: timer.spend(0 if next(calls) == (150 if mode == "sustained" else 52) else 400))
    series = timing.interleave(timer, [missed, steady(timer, 400)], [400, 400], mode, 0)
    assert [each.empty for each in series] == [True, False]


def test_long_kernels_are_timed_sustained_on_a_gpu_alone():
    timer = FakeTimer()
    assert [timing.default_mode(timer, us, memory_bound=False) for us in (1500, 900)] == ["sustained", "cold"]
    assert timing.default_mode(timer, 1500, memory_bound=True) == "cold"
    timer.method = "host clock"
    assert timing.default_mode(timer, 1500, memory_bound=False) == "cold"


@pytest.mark.parametrize(("thorough", "order"), [(True, "abcbaab"), (False, "abc")])
def test_sustained_is_whole_blocks_and_close_times_get_three_in_alternating_order(thorough, order):
    timer, times = FakeTimer(), {"a": 2000, "b": 2030, "c": 2200}
    steps = {name: steady(timer, us) for name, us in times.items()}
    series = timing.interleave(timer, [*steps.values()], [*times.values()], "sustained", 1000, thorough=thorough)
    assert [each.samples for each in series] == [[us] * order.count(name) for name, us in times.items()]
    assert [{step.call for step in run} for run, _ in timer.runs] == [{steps[name].call} for name in order]
    assert [step.timed for step in timer.runs[0][0]] == [False] * 20 + [True] * 500  # 40 ms, then 1 s


def test_two_close_rivals_far_behind_the_scored_candidate_get_no_more_blocks():
    timer, times = FakeTimer(), [2000, 2200, 2210]
    series = timing.interleave(timer, [steady(timer, us) for us in times], times, "sustained", 1000, thorough=True)
    assert [each.samples for each in series] == [[us] for us in times]


def test_a_rough_candidate_gets_a_tenth_of_a_block_and_no_round_for_its_noise():
    timer, rng = FakeTimer(), random.Random(0)
    timing.interleave(timer, [steady(timer, 2000), steady(timer, 4000)], [2000, 4000], "sustained", 0, rough={1})
    assert [sum(step.timed for step in run) for run, _ in timer.runs] == [500, 25]
    steps = [steady(timer, 10), Step(lambda: timer.spend(rng.uniform(50, 150)))]
    assert [each.rounds for each in timing.interleave(timer, steps, [10, 100], "cold", 60, rough={1})] == [3, 3]


def test_a_sustained_sample_is_the_mean_of_its_block():
    timer, calls = FakeTimer(), itertools.count()
    hoarder = Step(lambda: timer.spend(16_000 if next(calls) % 15 == 0 else 1000))  # its median call takes 1000
    assert medians(timing.interleave(timer, [hoarder], [2000], "sustained", 0)) == [pytest.approx(2000, rel=0.02)]


@pytest.mark.parametrize("seed", range(10))
def test_a_clock_that_wanders_once_a_second_averages_out(seed):
    timer = FakeTimer()
    timer.now_us = random.Random(seed).uniform(0, 1e6)

    def wandering(us):
        return Step(lambda: timer.spend(us / (1 + 0.08 * math.sin(2 * math.pi * timer.now_us / 1e6))))

    # The estimates are from before the power limit was met.
    for thorough in (True, False):
        series = timing.interleave(
            timer, [*map(wandering, (1500, 1530))], [1300] * 2, "sustained", 0, thorough=thorough
        )
        assert medians(series) == pytest.approx([1500, 1530], rel=0.002)


@pytest.mark.parametrize(("us", "expected"), [(0, (400, 10_000)), (3, (400, 10_000)), (5e6, (0, 1))])
def test_a_block_is_bounded_for_very_short_and_very_long_calls(us, expected):
    assert timing.calls_per_turn(FakeTimer(), "sustained", us) == expected


@pytest.mark.parametrize("mode", ["cold", "warm", "sustained"])
def test_a_candidate_in_another_process_is_timed_the_same_way(mode):
    here, there, turns = FakeTimer(), FakeTimer(), []
    steps = [steady(here, 2000), steady(here, 2000)]
    series = timing.interleave(
        here,
        steps,
        [2000] * 2,
        mode,
        0,
        remote=timing.Remote(functools.partial(timing.take_turn, there, steady(there, 2000)), 2000),
        on_turn=lambda: turns.append(len(here.runs)),
    )
    assert series[0].samples == series[1].samples == series[2].samples
    assert set(turns) >= set(range(len(here.runs)))  # the time limit starts again before every run
    for run, _ in here.runs:  # nobody's calls are split up by another's
        assert len([*itertools.groupby(step.call for step in run)]) == len({step.call for step in run})


def test_host_cost_leaves_out_the_devices_time(monkeypatch):
    clock = FakeTimer()
    monkeypatch.setattr(timing, "perf_counter", lambda: clock.now_us / 1e6)
    monkeypatch.setattr(timing.torch.cuda, "synchronize", lambda: clock.spend(30_000))
    assert timing.host_costs([lambda: clock.spend(15), lambda: clock.spend(4)]) == pytest.approx([15, 4])
    assert clock.now_us < 2e6 * timing.HOST_BUDGET_S
