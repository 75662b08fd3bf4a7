"""tools/setup_peers.sh, with a `python` whose pip only logs what it is asked for."""

import os
import subprocess
import sys

import pytest
from support.paths import ROOT

from floorline.kernels.peers import FA3, FLA, LIBRARIES, NATTEN, TRITON_KERNELS

PYTHON = f"""#!/bin/bash
[ "$2" = pip ] || exec {sys.executable} "$@"
echo "$*" >> "$LOG"
[[ "$*" != *"$FAILING"* ]]
"""


@pytest.fixture
def set_up(tmp_path):
    (tmp_path / "python").write_text(PYTHON)
    (tmp_path / "python").chmod(0o755)
    (log := tmp_path / "log").touch()

    def run(*names, failing="nothing"):
        env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "LOG": str(log), "FAILING": failing}
        done = subprocess.run([ROOT / "tools/setup_peers.sh", *names], env=env, capture_output=True, text=True)
        calls = log.read_text().splitlines()
        assert all("-c constraints/gpu.txt" in call for call in calls)  # so that torch stays
        return done, [each for each in LIBRARIES if any(each.requirement in call.split() for call in calls)]

    return run


def test_one_peer_that_cannot_be_installed_stops_no_other(set_up):
    done, tried = set_up(failing=NATTEN.requirement)
    assert (done.returncode, tried) == (1, list(LIBRARIES))
    assert f"could not install {NATTEN.requirement};" in done.stderr


def test_only_the_named_peers_are_installed(set_up):
    done, tried = set_up(FLA.distribution, FA3.distribution)
    assert (done.returncode, set(tried)) == (0, {FLA, FA3, TRITON_KERNELS})


def test_an_unknown_name_is_refused_before_anything_is_installed(set_up):
    done, tried = set_up(FLA.distribution, "flash")
    assert (done.returncode, tried) == (2, []) and "no peer is named 'flash'" in done.stderr
