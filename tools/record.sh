#!/usr/bin/env bash
# Record the runs that ship in the package, on this machine's GPU. docs/dev/recording.md has the whole procedure.
set -euo pipefail

usage() {
    echo "usage: tools/record.sh [-k TEXT] [-m | TRACE]
  -k TEXT  record only the definitions whose name contains TEXT
  -m       record the model set, in place of the built-in one; on an H100 only
  TRACE    the folder of published Trace files, to record that run too; on an H100 only" >&2
    exit 2
}
refuse() {
    echo "error: $1" >&2
    exit 2
}

containing='' trace='' models=''
while getopts k:m option; do
    case $option in
    k) [ -n "$OPTARG" ] && containing=$OPTARG || usage ;;
    m) models=yes ;;
    *) usage ;;
    esac
done
shift $((OPTIND - 1))
[ $# -le 1 ] || usage
if [ $# = 1 ]; then
    [ -z "$models" ] || usage
    [ -d "$1" ] || refuse "$1: no such folder"
    trace=$(realpath -- "$1")
fi

cd "$(dirname "$0")/.."
command -v floorline >/dev/null || refuse "floorline is not on the PATH; run \`. .venv/bin/activate\` first"
recorded=src/floorline/results/recorded
mkdir -p build
work=$(mktemp -d "$PWD/build/record.XXXXXX")
export PYTHONPATH=$PWD/src${PYTHONPATH:+:$PYTHONPATH} # measure this checkout, whatever else is installed
export FLOORLINE_CACHE_DIR=$work/cache                # so that only the shipped tuning tables count
on_failure="The shipped records are unchanged. What was measured is in $work."
trap '[ $? = 0 ] || echo "$on_failure" >&2' EXIT

# Without a GPU, bench succeeds in the interpreter, and those results must not replace the shipped ones.
floorline doctor --json >"$work/doctor.json"
run=$(
    python - "$work/doctor.json" <<'PYTHON'
import json, sys
from floorline.hardware.datasheet import find_gpu
from floorline.results import fingerprints, shipped

with open(sys.argv[1]) as file:
    machine = json.load(file)
if not (gpu := find_gpu(machine["device"])) or gpu.name not in shipped.RUN_ON:
    sys.exit(f"error: runs are recorded on an {' or '.join(shipped.RUN_ON)}, not on {machine['device']}")
triton, wanted = machine["versions"]["triton"], fingerprints.installed()["triton"]
if (gpu.name, triton) == ("H100", shipped.NEWEST_TRITON):
    print("newest-triton")
elif triton == wanted:
    print(shipped.RUN_ON[gpu.name])
else:
    sys.exit(f"error: runs are recorded under Triton {wanted}, not {triton}; install with constraints/gpu.txt")
PYTHON
)
[ -z "$trace" ] || [ "$run" = builtin ] || refuse "the published files are recorded on an H100 only, with constraints/gpu.txt"
[ -z "$models" ] || [ "$run" = builtin ] || refuse "the model set is recorded on an H100 only, with constraints/gpu.txt"

options=()
[ -z "$containing" ] || options+=(-k "$containing")
[ "$run" != builtin ] || options+=(--full)
[ -z "$models" ] || run=models options+=(--suite models)
runs=("$run")
if [ -n "$trace" ]; then # first, because it fails at once where -k matches no published definition
    floorline bench "$trace" "${options[@]}" --out "$work/new/published"
    runs+=(published)
fi
floorline bench "${options[@]}" --out "$work/new/$run"

# A definition's file is replaced, never appended to, so that one run of it ships.
mkdir "$work/old"
for run in "${runs[@]}"; do
    mkdir -p "$work/next/$run"
    if [ -n "$containing" ] && [ -d "$recorded/$run" ]; then
        cp -R "$recorded/$run/." "$work/next/$run"
        find "$work/next/$run" -name "*$containing*.jsonl" -delete
    fi
    cp -R "$work/new/$run/traces" "$work/next/$run"
done
on_failure="The records could not all be replaced. The old ones are in $work/old, and the new ones in $work/new."
for run in "${runs[@]}"; do
    [ ! -d "$recorded/$run" ] || mv "$recorded/$run" "$work/old/$run"
    mv "$work/next/$run" "$recorded/$run"
done

on_failure="The new records are in place, and the old ones are in $work/old.
Finish with: make fingerprints && python tools/update_docs.py"
make fingerprints
python tools/update_docs.py
rm -r "$work"
