"""What is usable on this machine. Each op is really run, which also compiles it."""

import importlib.util
import platform
from typing import Any, get_args

import torch

from floorline import ops
from floorline.bench.check.machine import describe_machine, open_session
from floorline.bench.worker.candidates import peer_version
from floorline.io.files import cache_dir
from floorline.kernels import registry
from floorline.kernels.case_types import build_inputs, case_of
from floorline.kernels.runtime import selftest
from floorline.kernels.runtime.overrides import Implementation
from floorline.kernels.runtime.plan_choice import Unavailable
from floorline.kernels.spec_types import Builtin
from floorline.measure.compare import compare
from floorline.measure.session import DeviceSession

SAMPLE_SIZE = 256  # the most that any axis has in the call that tries an op


def _try(builtin: Builtin, implementation: Implementation, session: DeviceSession) -> dict[str, str]:
    signature, case = builtin.signature, case_of(builtin.signature)
    if implementation == "hopper" and not importlib.util.find_spec(f"floorline.kernels.{signature.family}.hopper"):
        return {"status": "not needed", "note": "the triton kernel is the one for Hopper too"}
    axes = {name: min(size, SAMPLE_SIZE) for name, size in {**builtin.constants, **builtin.workloads[0]}.items()}
    inputs = build_inputs(builtin, builtin.miniature or axes, torch.Generator(session.device).manual_seed(0))
    try:
        with ops.use(implementation):
            results = [case.ours(inputs)(), case.reference(**inputs)]
        names = [output.name for output in signature.outputs]
        actual, expected = (dict(zip(names, r if isinstance(r, tuple) else (r,), strict=True)) for r in results)
        by_family = case.check_outputs(inputs, actual, expected) if case.check_outputs else {}
        for name, tolerance in signature.tolerances.items():
            if (
                fault := by_family[name]
                if name in by_family
                else compare(actual[name], expected[name], tolerance).fault
            ):
                return {"status": "failed", "note": f"{name}: {fault}"}
    except Unavailable as reason:
        return {"status": "unavailable", "note": reason.why}
    except Exception as error:
        return {"status": "failed", "note": f"{type(error).__name__}: {error}"}
    return {"status": "ok", "note": "in the interpreter" if implementation == "triton" and not session.on_gpu else ""}


def _peers(session: DeviceSession) -> dict[str, dict[str, Any]]:
    found = {}
    for peer in (peer for signature in registry.signatures() for peer in case_of(signature).peers):
        if not (version := peer_version(peer)):
            why = peer.absence
        else:
            why = "" if session.on_gpu or peer.on_cpu else "needs a GPU"
        found[peer.name] = {"usable": not why, "version": version, "note": why, "install": peer.install or None}
    return found


def examine() -> dict[str, Any]:
    session = open_session()
    selftest.forget_failures()
    machine = describe_machine(session)
    firsts = {each.signature.family: each for each in reversed([*registry.builtins(), *registry.models()])}
    return {
        "device": machine.name,
        "gpu": session.on_gpu,
        "sm": list(machine.device.sm) if session.on_gpu else None,
        "free_memory_bytes": machine.memory_bytes,
        "versions": {"python": platform.python_version(), **machine.libs},
        "timer": session.timer.method,
        "latency_us": session.ceilings.latency_us,
        "bandwidth": session.ceilings.bandwidth,
        "cache_dir": str(cache_dir()),
        "implementations": {
            family: {name: _try(firsts[family], name, session) for name in get_args(Implementation)}
            for family in registry.FAMILIES
        },
        "peers": _peers(session),
    }
