import csv
import math
import random
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from floorline import fusion
from floorline.fusion import Report, StageTrace, bootstrap_diff_ci, compute_verdict, stats, summarize

TRACES = [StageTrace("a", [700], 100), StageTrace("b", [100], 100, True)]  # 200 of 1,000 bytes can go
times = st.floats(0.01, 1e6)


def around(us, spread=0.1):
    return [us + spread * step for step in range(-4, 5)]


def test_each_consumer_adds_a_read_that_can_go():
    traces = [StageTrace("a", [50], 10, consumers=2), StageTrace("b", [10], 4), StageTrace("c", [10, 4], 7, True)]
    assert (fusion.total_bytes(traces), fusion.eliminable_bytes(traces)) == (95, 38)


@settings(derandomize=True, deadline=None)
@given(times, times, times, st.integers(1, 10**12), st.floats(0, 1))
def test_the_three_parts_add_up_to_the_gain(stream, graph, fused, total, share):
    v = compute_verdict(stream, graph, total, int(total * share), t_fused=fused)
    assert v.delta_launch + v.b_bytes_est + v.residual_us == pytest.approx(stream - fused, abs=1e-6)
    assert v.b_ceiling == pytest.approx(v.eliminable_bytes / v.achieved_bw)


@settings(derandomize=True, deadline=None)
@given(times, st.integers(1, 10**9))
def test_at_the_threshold_the_time_does_not_decide(graph, eliminable):
    assert compute_verdict(1, graph, 100 * eliminable, eliminable).bound == "material-byte-opportunity"
    assert compute_verdict(1, graph, 100 * eliminable + 1, eliminable).bound == "low-byte-opportunity"


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: StageTrace("a", [-1], 1), "non-negative"),
        (lambda: StageTrace("a", [1], 1, consumers=0), "at least one consumer"),
        (lambda: compute_verdict(0, 1, 1, 0), "t_stream"),
        (lambda: compute_verdict(1, math.nan, 1, 0), "t_graph"),
        (lambda: compute_verdict(1, 1, 1, 0, t_fused=math.inf), "t_fused"),
        (lambda: compute_verdict(1, 1, 0, 0), "total_bytes"),
        (lambda: compute_verdict(1, 1, 1, 2), "eliminable_bytes"),
        (lambda: compute_verdict(1, 1, 1, 0, math.nan), "threshold"),
        (lambda: compute_verdict(1, 1, 1, 0, delta_launch_ci=(2, 1)), "ordered"),
        (lambda: summarize([]), "non-empty"),
        (lambda: summarize([[1.0]]), "one-dimensional"),
        (lambda: summarize([1, math.inf]), "finite"),
        (lambda: bootstrap_diff_ci([1], [1, 2]), "two samples"),
        (lambda: bootstrap_diff_ci([1, 2], [1, 2], ci=1), "ci must"),
        (lambda: bootstrap_diff_ci([1, 2], [1, 2], n_resamples=0), "n_resamples"),
    ],
)
def test_bad_figures_are_refused(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_quartiles_interpolate():
    summary = summarize([4, 1, 3, 2])
    assert (summary.median, summary.p25, summary.p75, summary.iqr, summary.n) == (2.5, 1.75, 3.25, 1.5, 4)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(times, min_size=2, max_size=9), st.lists(times, min_size=2, max_size=9))
def test_an_interval_lies_within_what_the_samples_allow(a, b):
    low, high, point = bootstrap_diff_ci(a, b, n_resamples=200)
    assert point == pytest.approx(statistics.median(a) - statistics.median(b))
    for ends in ((low, high), stats.gain_intervals(a, b, 0.5)[0]):
        assert min(a) - max(b) - 1e-6 <= ends[0] <= ends[1] <= max(a) - min(b) + 1e-6


def test_the_remainders_interval_is_the_plain_loops_even_across_chunks(monkeypatch):
    monkeypatch.setattr(stats, "_CHUNK", 777)
    source, rng = random.Random(1), random.Random(42)
    graph, fused = ([source.uniform(9, 11) for _ in range(6)] for _ in range(2))
    medians = ([statistics.median(rng.choice(s) for _ in s) for s in (graph, fused)] for _ in range(10_000))
    ordered = sorted(g * 0.75 - f for g, f in medians)
    assert stats.gain_intervals(graph, fused, 0.25)[1] == pytest.approx((ordered[250], ordered[9749]))


@pytest.mark.parametrize(
    ("fused", "advice"),
    [
        (None, "worth timing"),
        (around(70), "fuse: the candidate takes 30.0% less"),
        (around(127), "keep the graph: the candidate is 27.0% slower"),
        (
            around(99.9, 1),
            "undecided: these trials cannot tell the candidate from the graph. Uncertain: the fused gain",
        ),
    ],
)
def test_measurement_decides_the_advice(fused, advice):
    *_, verdict = Report("c", around(105), around(100), TRACES, fused).render().splitlines()
    assert verdict.startswith("Verdict: MATERIAL-BYTE-OPPORTUNITY") and advice in verdict


@pytest.mark.parametrize(
    ("stream", "fused", "doubt"),
    [(100, 50, "launch saving's interval spans 0"), (120, 50, "spans B"), (105, 80, "S's interval spans 0")],
)
def test_an_interval_that_spans_a_decision_is_named(stream, fused, doubt):
    (found,) = Report("c", around(stream), around(100), TRACES, around(fused)).verdict().doubts
    assert doubt in found


def test_a_material_share_under_a_larger_launch_saving_gets_a_caution():
    assert "Caution" in compute_verdict(150, 100, 1000, 200).render()
    assert "Caution" not in compute_verdict(105, 100, 1000, 200).render()


def test_one_trial_gives_no_interval_and_no_winner():
    verdict = Report("c", [3.0], [2.0], TRACES, [1.0]).verdict()
    assert (verdict.delta_launch_ci, verdict.outcome, verdict.doubts) == (None, "undecided", ["only 1 trial(s)"])


def test_a_failed_capture_has_no_verdict_and_no_graph_rows(tmp_path):
    report = Report("=c", [3.0], [3.0], TRACES, graph_ok=False, graph_skip_reason="it syncs")
    with pytest.raises(RuntimeError, match="it syncs"):
        report.verdict()
    report.to_csv(tmp_path / "t.csv")
    rows = [*csv.reader((tmp_path / "t.csv").read_text().splitlines())]
    assert rows == [["name", "variant", "trial", "us_per_invocation"], ["'=c", "stream", "0", "3.0"]]
