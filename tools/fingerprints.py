"""Write the fingerprint of every built-in shape, and of the model set's recorded definitions, to `fingerprints.json`.

Run it after any change to a kernel or a plan, under the Triton of the recorded runs: `make fingerprints`. It compiles
for each recorded GPU and needs none. Rows whose fingerprint changes show as stale until they are recorded again.
"""

import argparse
import json
import os
import sys
import tempfile

import triton

from floorline.hardware.datasheet import require_gpu
from floorline.hardware.device import from_datasheet
from floorline.kernels import registry
from floorline.kernels.case_types import case_of, meta_inputs
from floorline.kernels.runtime import compile_only
from floorline.kernels.runtime.fingerprint import fingerprint
from floorline.kernels.runtime.planned_call import record_calls
from floorline.kernels.runtime.selftest import RECORDED_TRITON
from floorline.kernels.spec_types import Builtin
from floorline.results import fingerprints, shipped


def recorded_models(gpu: str) -> list[Builtin]:
    """List the model set's definitions that have records on `gpu`. No other can be stale, so no other is compiled."""
    names = {record.definition for record in shipped.recorded(print, "models")} if gpu == shipped.MODELS_ON else set()
    return [each for each in registry.models() if each.name in names]


def fingerprints_on(gpu: str) -> dict[str, dict[str, str]]:
    """Return the fingerprints by definition and shape."""
    device = from_datasheet(require_gpu(gpu))
    compile_only.target(device)
    found: dict[str, dict[str, str]] = {}
    for builtin in (*registry.builtins(), *recorded_models(gpu)):
        for axes in builtin.workloads:
            (call,) = record_calls(case_of(builtin.signature).ours(meta_inputs(builtin, axes)), dry=True, device=device)
            found.setdefault(builtin.name, {})[fingerprints.shape_key(axes)] = fingerprint(call.launches())
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and exit with 1 if the file is outdated")
    check = parser.parse_args().check
    if triton.__version__ not in RECORDED_TRITON:
        parser.error(f"the records are from Triton {RECORDED_TRITON[0]}, but this is {triton.__version__}")
    with tempfile.TemporaryDirectory() as empty:
        os.environ["FLOORLINE_CACHE_DIR"] = empty  # only the shipped tuning tables count
        gpus = {gpu: fingerprints_on(gpu) for gpu in shipped.RUN_ON}
    content = {"version": fingerprints.VERSION, "triton": triton.__version__, "gpus": gpus}
    stored = fingerprints.installed() if fingerprints.PATH.exists() else {"gpus": {}}
    for gpu, definitions in gpus.items():
        for name, shapes in definitions.items():
            if changed := shapes.items() - stored["gpus"].get(gpu, {}).get(name, {}).items():
                print(f"{gpu} {name}: {len(changed)} of {len(shapes)} shapes changed")
    if not check:
        fingerprints.PATH.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    return int(check and content != stored)


if __name__ == "__main__":
    sys.exit(main())
