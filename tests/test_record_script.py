"""tools/record.sh, in a made-up checkout whose `floorline`, `make` and update_docs.py are stand-ins."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.paths import ROOT

from floorline.results import fingerprints, shipped

H100, H200 = "NVIDIA H100 80GB HBM3", "NVIDIA H200"
OLD = {f"{run}/{name}": "old" for run in ("builtin", "published", "h200") for name in ("gemm", "rmsnorm", "removed")}

# Each logs its command line. The step that matches the pattern $FAILING fails, `bench` after it has written results.
FLOORLINE = """#!/bin/bash
echo "floorline $*" | sed 's/ --out .*//' >> "$LOG"
if [ "$1" = doctor ]; then
    echo "$DOCTOR"
else
    [ ! -e "$FLOORLINE_CACHE_DIR/tuned" ] || exit 3
    folder=${*: -1}/traces/floorline/op
    mkdir -p "$folder"
    echo new >> "$folder/gemm.jsonl"
    [[ "$*" == *"-k gemm"* ]] || echo new >> "$folder/rmsnorm.jsonl"
fi
[[ "$*" != $FAILING ]]
"""
MAKE = '#!/bin/bash\necho "make $*" >> "$LOG"\n[[ "$*" != $FAILING ]]\n'
UPDATE_DOCS = 'import os\nprint("update_docs", file=open(os.environ["LOG"], "a"))\n'


def contents(folder):
    return {f"{path.parents[3].name}/{path.stem}": path.read_text().strip() for path in folder.rglob("*.jsonl")}


class Checkout:
    def __init__(self, root):
        self.root, self.recorded = root, root / "src/floorline/results/recorded"
        files = {"bin/floorline": FLOORLINE, "bin/make": MAKE, "tools/update_docs.py": UPDATE_DOCS, "log": ""}
        files |= {self.recorded / f"{key.replace('/', '/traces/floorline/op/')}.jsonl": "old" for key in OLD}
        for name, text in files.items():
            (path := root / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            path.chmod(0o755)
        shutil.copy(ROOT / "tools/record.sh", root / "tools")
        (root / "elsewhere/my trace").mkdir(parents=True)
        (root / "users-cache/tuned").mkdir(parents=True)

    def record(self, *arguments, device=H100, triton=None, failing=""):
        settings = {
            "PATH": os.pathsep.join([str(self.root / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]),
            "DOCTOR": json.dumps(
                {"device": device, "versions": {"triton": triton or fingerprints.installed()["triton"]}}
            ),
            "FLOORLINE_CACHE_DIR": str(self.root / "users-cache"),
            "LOG": str(self.root / "log"),
            "FAILING": failing,
        }
        command, cwd = [self.root / "tools/record.sh", *arguments], self.root / "elsewhere"
        return subprocess.run(command, cwd=cwd, env=os.environ | settings, capture_output=True, text=True)

    def steps(self):
        return (self.root / "log").read_text().splitlines()


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path / "a checkout")


def test_an_h100_replaces_its_two_runs_and_then_updates_the_fingerprints_and_docs(checkout):
    done = checkout.record("my trace")
    assert (done.returncode, done.stderr) == (0, "")
    assert checkout.steps() == [
        "floorline doctor --json",
        f"floorline bench {checkout.root}/elsewhere/my trace --full",
        "floorline bench --full",
        "make fingerprints",
        "update_docs",
    ]
    new = {f"{run}/{name}": "new" for run in ("builtin", "published") for name in ("gemm", "rmsnorm")}
    assert contents(checkout.recorded) == new | {key: "old" for key in OLD if key.startswith("h200")}
    assert not list((checkout.root / "build").iterdir())


def test_an_h200_records_the_default_shapes_and_k_keeps_the_other_definitions(checkout):
    assert checkout.record("-k", "gemm", device=H200).returncode == 0
    assert "floorline bench -k gemm" in checkout.steps()
    assert contents(checkout.recorded) == OLD | {"h200/gemm": "new"}


def test_the_newest_triton_has_a_run_of_its_own_with_the_default_shapes(checkout):
    assert checkout.record(triton=shipped.NEWEST_TRITON).returncode == 0
    assert "floorline bench" in checkout.steps()
    assert contents(checkout.recorded) == OLD | {"newest-triton/gemm": "new", "newest-triton/rmsnorm": "new"}


def test_m_records_the_model_set_alone(checkout):
    assert checkout.record("-m").returncode == 0
    assert checkout.steps()[1:] == ["floorline bench --full --suite models", "make fingerprints", "update_docs"]
    assert contents(checkout.recorded) == OLD | {"models/gemm": "new", "models/rmsnorm": "new"}


@pytest.mark.parametrize("failing", ["doctor*", "bench /*", "bench --full*"])
def test_a_failed_run_changes_no_record(checkout, failing):
    done = checkout.record("my trace", failing=failing)
    assert done.returncode == 1 and "records are unchanged" in done.stderr
    assert contents(checkout.recorded) == OLD and "make fingerprints" not in checkout.steps()


def test_a_failure_after_the_run_loses_neither_the_old_records_nor_the_new(checkout):
    done = checkout.record(failing="fingerprints")
    assert done.returncode == 1 and "Finish with: make fingerprints" in done.stderr
    (old,) = checkout.root.glob("build/record.*/old")
    assert (contents(old)["builtin/gemm"], contents(checkout.recorded)["builtin/gemm"]) == ("old", "new")


@pytest.mark.parametrize(
    ("arguments", "machine", "cause"),
    [
        ([], {"device": "CPU"}, "an H100 or H200, not on CPU"),
        ([], {"device": "NVIDIA H100 PCIe"}, "not on NVIDIA H100 PCIe"),
        ([], {"triton": "1.0"}, "not 1.0"),
        (["my trace"], {"device": H200}, "on an H100 only"),
        (["-m"], {"device": H200}, "on an H100 only"),
        (["-m", "my trace"], {}, "usage:"),
        (["absent"], {}, "absent: no such folder"),
        (["-k", ""], {}, "usage:"),
        (["my trace", "-k", "gemm"], {}, "usage:"),
    ],
)
def test_a_wrong_machine_or_argument_is_refused_before_anything_is_measured(checkout, arguments, machine, cause):
    done = checkout.record(*arguments, **machine)
    assert done.returncode and cause in done.stderr
    assert contents(checkout.recorded) == OLD and not any("bench" in step for step in checkout.steps())
