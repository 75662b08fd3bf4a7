"""Peers meet the same checks as solutions. On the CPU, with a fake clock."""

import itertools
import types
from unittest import mock

import pytest
import torch
from bench import sets
from measure.fakes import FakeTimer

from floorline.bench.messages import Job
from floorline.bench.planning import workloads_with
from floorline.bench.worker import evaluate
from floorline.bench.worker.candidates import LocalCandidate
from floorline.definitions.builtin import builtin_set
from floorline.definitions.match import match_kernel
from floorline.kernels.case_types import Peer, Prepared, on_new_inputs
from floorline.kernels.neighborhood.reference import attend
from floorline.measure.session import DeviceSession


def right(given):
    return torch.tanh(given["x"]) * given["w"] * 1e-4


def evaluate_peers(monkeypatch, job, peers, timer=None, on_gpu=False):
    """Evaluate a job whose only candidates are `peers`, a `prepare` for each name."""
    session, outputs = DeviceSession(torch.device("cpu")), list(job.definition.outputs)
    session.timer, session.ceilings, session.on_gpu = timer, None, on_gpu
    monkeypatch.setattr(evaluate, "reference_work", lambda *_: None)  # no ceilings, so no floor
    candidates = [LocalCandidate(session, lambda stage: None, Peer(*each), "peer", outputs) for each in peers.items()]
    monkeypatch.setattr(evaluate, "local_candidates", lambda *_: candidates)
    return evaluate.evaluate(job, session, lambda stage: None, types.SimpleNamespace(start=lambda solution: None))


@pytest.fixture
def time_peers(monkeypatch):
    def run(**peers):
        """Each peer is (microseconds, a function of the inputs), perhaps with one that finishes its result and one
        that converts its inputs."""
        timer = FakeTimer()

        def peer(us, function, finish=None, convert=None):
            def prepare(given):
                reset = convert and on_new_inputs(given, lambda: convert(given))
                return Prepared(lambda: timer.spend(us) or function(given), reset, finish)

            return prepare

        result = evaluate_peers(monkeypatch, sets.job(), {name: peer(*each) for name, each in peers.items()}, timer)
        return result, {candidate.name: candidate for candidate in result.candidates}

    return run


def test_only_a_right_peer_gets_a_time(time_peers):
    calls = itertools.count()
    result, candidates = time_peers(
        honest=(20, right),
        wrong=(1, lambda given: 1.01 * right(given)),
        raising=(1, lambda given: 1 / 0),
        wrong_later=(1, lambda given: right(given) * (next(calls) < 10)),
        in_place=(1, lambda given: given["x"].tanh_() * given["w"] * 1e-4),
        untraced=(0, right),
    )
    assert {name: set(candidate.samples) for name, candidate in candidates.items() if candidate.samples} == {
        "honest": {20}
    }
    logs = {name: candidate.checks["a"].log for name, candidate in candidates.items()}
    assert logs["raising"].startswith("ZeroDivisionError") and logs["wrong_later"].startswith("on a later call")
    assert (logs["in_place"], logs["untraced"]) == ("it changed its input x", "a timed call put no work on the device")
    assert (result.method, result.mode) == ("cupti", "cold")


def test_long_kernels_get_a_sustained_sample_and_close_ones_three(time_peers):
    result, candidates = time_peers(a=(4000, right), b=(4050, right), c=(5000, right), d=(5100, right))
    assert result.mode == "sustained"
    assert [candidates[name].samples for name in "abc"] == [[4000] * 3, [4050] * 3, [5000]]
    assert [name for name, candidate in candidates.items() if candidate.rough] == ["d"]


def test_a_peers_own_layout_is_converted_for_the_check_alone(time_peers):
    finished = []
    _, candidates = time_peers(transposed=(20, lambda given: right(given).T, lambda y: finished.append(1) or y.T))
    assert candidates["transposed"].passing and len(candidates["transposed"].samples) == 60
    assert len(finished) == 2  # before and after the timing


def test_a_peers_copy_of_the_inputs_follows_them_and_is_not_made_again_for_each_call(time_peers):
    copies = []

    def convert(given):
        copies.append({name: tensor.clone() for name, tensor in given.items()})

    _, candidates = time_peers(copying=(20, lambda _: right(copies[-1]), None, convert))
    assert candidates["copying"].passing and len(candidates["copying"].samples) == 60
    assert len(copies) == 3  # for each of the two checks, and once for all the timed calls


def test_a_sampled_job_catches_wrong_values_unwritten_ones_and_changed_inputs(monkeypatch):
    name, builtin = "neighborhood_attention_3d_h8_d64_kt3_ky5_kx5", builtin_set()
    definition = builtin.definitions[name]
    (workload,) = workloads_with(definition, builtin.workloads[name], {"B": 1, "T": 3, "Y": 5, "X": 6})
    monkeypatch.setattr("floorline.bench.messages.SAMPLED_ABOVE_BYTES", 0)
    job = Job(definition, (workload,), {}, match=match_kernel(definition, {}), timed=False)

    def peer(spoil):
        def call(given):
            out = attend(**given).bfloat16()
            spoil(out, given)
            return out

        return lambda given: Prepared(lambda: call(given))

    spoilers = {
        "elements are outside": lambda out, given: out[0, -1, -1, -1].zero_(),
        "holds NaN": lambda out, given: out[0, 1, 2, 3].fill_(torch.nan),
        "changed its input k": lambda out, given: given["k"][0, 1, 1, 1].add_(1),
        "right": lambda out, given: None,  # after the input has been restored
    }
    *wrong, right = evaluate_peers(monkeypatch, job, {name: peer(each) for name, each in spoilers.items()}).candidates
    assert job.sampled and right.passing
    assert all(candidate.name in candidate.checks[workload.uuid].log for candidate in wrong)


@pytest.mark.parametrize("obstacle", [None, "its capture failed", "its graph misses work", "it is wrong"])
def test_a_candidate_without_a_graph_changes_no_other_candidates_time(monkeypatch, obstacle):
    timer, replaying = FakeTimer(), []

    def peer(us, troubled):
        def call(given):
            timer.spend(us if replaying else us + 22)  # the host's gaps between launches
            wrong = obstacle == "it is wrong" or (obstacle == "its graph misses work" and replaying)
            return right(given) * (2 if troubled and wrong else 1)

        return lambda given: Prepared(lambda: call(given))

    def capture(session, call):
        def replay():
            replaying.append(True)
            return call(), replaying.clear()

        return mock.Mock(side_effect=lambda: replay()[0], outputs=[])

    monkeypatch.setattr(DeviceSession, "capture", capture)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    job = sets.job(uncapturable=frozenset(["b"] if obstacle == "its capture failed" else []))
    a, b = evaluate_peers(monkeypatch, job, {"a": peer(36, False), "b": peer(50, True)}, timer, on_gpu=True).candidates
    assert (set(a.samples), a.eager, b.eager_samples) == ({36}, False, [])
    expected = {None: ({50}, False, set()), "it is wrong": (set(), False, set())}.get(obstacle, ({72}, True, {58}))
    assert (set(b.samples), b.eager, set(a.eager_samples)) == expected
