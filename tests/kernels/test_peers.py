"""Choosing a peer's best setting."""

import pytest
import torch

from floorline.kernels.case_types import Prepared
from floorline.kernels.peers import fastest


def taking(us):
    return lambda: Prepared(lambda: us)


def unsupported():
    raise NotImplementedError("no such tile")


def test_the_fastest_setting_is_kept_and_a_failing_one_left_out():
    assert fastest([taking(3), unsupported, taking(1), taking(2)], lambda prepared: prepared.call()).call() == 1


def test_a_peer_with_no_working_setting_fails_with_the_cause():
    with pytest.raises(NotImplementedError, match="no such tile"):
        fastest([unsupported], lambda prepared: prepared.call())


@pytest.mark.gpu
def test_a_trial_runs_the_call_on_the_gpu_and_resets_first():
    x, resets = torch.zeros(8, device="cuda"), []
    chosen = fastest([lambda: Prepared(lambda: x.add_(1), lambda: resets.append(x.zero_()))] * 2)
    assert x.tolist() == [1.0] * 8
    assert chosen.reset
    assert resets
