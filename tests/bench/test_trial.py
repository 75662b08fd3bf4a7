"""Peers meet the same checks as solutions. On the CPU, with a fake clock."""

import itertools
import types

import pytest
import torch
from bench import sets
from measure.fakes import FakeTimer

from floorline.bench import trial
from floorline.bench.entrants import Entrant
from floorline.kernels.case import Prepared


def right(given):
    return torch.tanh(given["x"]) * given["w"] * 1e-4


@pytest.fixture
def race(monkeypatch):
    def run(mode=None, **peers):
        """Each peer is (microseconds, a function of the inputs), and perhaps one that finishes its result."""
        timer = FakeTimer()

        def entrant(name, us, function, finish=None):
            def prepare(given):
                return Prepared(lambda: timer.spend(us) or function(given), finish=finish)

            return Entrant(name, "peer", prepare, ["y"])

        monkeypatch.setattr(trial, "entrants", lambda *_: [entrant(name, *each) for name, each in peers.items()])
        station = types.SimpleNamespace(
            device=torch.device("cpu"), on_gpu=False, timer=timer, ceilings=None, require_alive=lambda error: None
        )
        room = types.SimpleNamespace(admit=lambda solution: None)
        outcome = trial.Trial(sets.job(mode=mode), station, lambda stage: None, room).run()
        return outcome, {entry.name: entry for entry in outcome.entries}

    return run


def test_only_a_right_peer_gets_a_time(race):
    calls = itertools.count()
    outcome, entries = race(
        honest=(20, right),
        wrong=(1, lambda given: 1.01 * right(given)),
        raising=(1, lambda given: 1 / 0),
        wrong_later=(1, lambda given: right(given) * (next(calls) < 10)),
        in_place=(1, lambda given: given["x"].tanh_() * given["w"] * 1e-4),
        untraced=(0, right),
    )
    assert {name: set(entry.samples) for name, entry in entries.items() if entry.samples} == {"honest": {20}}
    logs = {name: entry.verdicts["a"].log for name, entry in entries.items()}
    assert logs["raising"].startswith("ZeroDivisionError") and logs["wrong_later"].startswith("on a later call")
    assert (logs["in_place"], logs["untraced"]) == ("it changed its input x", "a timed call put no work on the device")
    assert (outcome.method, outcome.mode) == ("cupti", "cold")


def test_long_kernels_get_three_sustained_samples(race):
    outcome, entries = race(a=(4000, right), b=(5000, right))
    assert (outcome.mode, entries["a"].samples, entries["b"].samples) == ("sustained", [4000] * 3, [5000] * 3)


def test_a_peers_own_layout_is_converted_for_the_check_alone(race):
    finished = []
    _, entries = race(transposed=(20, lambda given: right(given).T, lambda y: finished.append(1) or y.T))
    assert entries["transposed"].standing and len(entries["transposed"].samples) == 60
    assert len(finished) == 2  # before and after the timing
