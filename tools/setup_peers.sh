#!/usr/bin/env bash
# Install the peers of the recorded runs into the active environment, which holds floorline and constraints/gpu.txt's
# torch. Several peers compile their kernels on first use, so the machine needs the CUDA 13 toolkit's nvcc.
#
#     tools/setup_peers.sh                      # all of them
#     tools/setup_peers.sh flashinfer-python    # only those named
set -euo pipefail
cd "$(dirname "$0")/.."

install() { python -m pip install -c constraints/gpu.txt -c constraints/peers.txt "$@"; }

set_up() {
    case ${1%==*} in
    fla-core) install "$1" einops ;;
    flash-attn-4 | quack-kernels) install "$1" 'nvidia-cutlass-dsl[cu13]' ;;
    # Without its NCCL packages, which serve several GPUs and do not resolve on every index.
    flashinfer-python)
        install 'nvidia-cutlass-dsl[cu13]' apache-tvm-ffi click cuda-python cuda-tile einops ninja nvidia-cudnn-frontend \
            nvidia-ml-py portalocker requests tabulate tqdm && install --no-deps "$1"
        ;;
    # These ask for another torch or tvm-ffi than their libraries need.
    sgl-deep-gemm) install apache-tvm-ffi && install --no-deps "$1" ;;
    sgl-flash-mla | sglang-kernel) install --no-deps "$1" ;;
    sglang) install --no-deps "$1" && install -r constraints/sglang.txt torchvision transformers xgrammar ;;
    # PyPI has its source alone.
    natten) install cmake ninja setuptools wheel && NATTEN_CUDA_ARCH=9.0 install --no-build-isolation "$1" ;;
    *) install "$1" ;;
    esac
}

known=$(python -c 'from floorline.kernels.peers import LIBRARIES; print(*(x.requirement for x in LIBRARIES), sep="\n")' | sort -u)
wanted=()
for name; do
    wanted+=("$(grep -F -x -m1 -e "$name" <(cut -d= -f1 <<<"$known"))") || {
        echo "error: no peer is named '$name'; there are:" $(cut -d= -f1 <<<"$known") >&2
        exit 2
    }
done

failed=()
for requirement in $known; do
    [[ $# = 0 || " ${wanted[*]} " == *" ${requirement%==*} "* ]] || continue
    set_up "$requirement" || failed+=("$requirement")
done
[ ${#failed[@]} = 0 ] || {
    echo "error: could not install ${failed[*]}; the others are in place" >&2
    exit 1
}
echo "Done. \`floorline doctor\` shows which peers are usable."
