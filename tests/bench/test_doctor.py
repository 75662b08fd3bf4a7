import dataclasses
import json

import pytest
import torch
from support.cli import floorline
from support.kernels import BUILTINS

from floorline.bench import doctor
from floorline.bench.check.machine import open_session
from floorline.cli.doctor import _print
from floorline.io.files import read_cache, write_cache
from floorline.kernels.registry import FAMILIES
from floorline.kernels.rmsnorm.cases import CASES
from floorline.kernels.runtime import selftest


@pytest.mark.slow
def test_it_runs_every_op_names_what_is_missing_and_forgets_failed_self_tests():
    verdicts = {"a kernel that failed": "it does not match the reference", "one that passed": ""}
    for key, verdict in verdicts.items():
        write_cache("selftest", key, selftest._CACHE_VERSION, verdict)
    done = floorline("doctor", "--json")
    assert [read_cache("selftest", key, selftest._CACHE_VERSION) for key in verdicts] == [None, ""]
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads(done.stdout)
    assert found["gpu"] == torch.cuda.is_available()
    assert found["versions"]["torch"] == torch.__version__
    for family in FAMILIES:
        assert [found["implementations"][family][name]["status"] for name in ("reference", "triton")] == ["ok", "ok"]
    assert found["implementations"]["rmsnorm"]["hopper"]["status"] == "not needed"
    on_hopper = found["sm"] == [9, 0]
    assert found["implementations"]["gemm"]["hopper"]["status"] == ("ok" if on_hopper else "unavailable")
    assert found["peers"]["F.rms_norm"]["usable"]
    assert all(peer["usable"] != bool(peer["note"]) for peer in found["peers"].values())


def test_a_wrong_kernel_is_reported(monkeypatch):
    wrong = dataclasses.replace(CASES["rmsnorm"], ours=lambda inputs: lambda: inputs["hidden_states"])
    monkeypatch.setitem(CASES, "rmsnorm", wrong)
    result = doctor._try(BUILTINS["rmsnorm_h4096"], "triton", open_session())
    assert result["status"] == "failed"
    assert "outside the tolerance" in result["note"]


def test_it_says_once_how_to_get_each_missing_peer(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "peer_version", lambda peer: None if peer.package else "2.11")
    peers = doctor._peers(open_session())
    assert all(peer["version"] or peer["install"].startswith("tools/setup_peers.sh ") for peer in peers.values())
    machine = {"device": "CPU", "gpu": False, "free_memory_bytes": 1, "latency_us": 1, "bandwidth": 1, "timer": ""}
    _print(machine | {"versions": {}, "cache_dir": "", "implementations": {}, "peers": peers})
    printed = capsys.readouterr().out
    for package in ("fla-core", "sglang", "humming-kernels", "sgl-flash-mla", "natten"):
        assert printed.count(f"tools/setup_peers.sh {package}\n") == 1
