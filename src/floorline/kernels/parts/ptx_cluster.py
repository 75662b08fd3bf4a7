# mypy: allow-untyped-defs
"""PTX for clusters of CTAs, and for TMA boxes that each thread chooses. As in `ptx.py`, its scalars are its own."""

from floorline.kernels.parts.ptx import _asm
from floorline.kernels.runtime.gluon import constexpr_function, gl, jit


@jit
def rank():
    if gl.num_ctas() == 1:
        return gl.to_tensor(0)
    else:
        return gl.inline_asm_elementwise("mov.u32 $0, %cluster_ctarank;", "=r", [], gl.int32, True, 1)


@jit
def cluster_arrive(RELAXED: gl.constexpr):
    _asm("barrier.cluster.arrive" + (".relaxed" if RELAXED else "") + "; // $0", "=r", [])


@jit
def cluster_wait():
    _asm("barrier.cluster.wait; // $0", "=r", [])


@jit
def sync_cluster(RELAXED: gl.constexpr):
    """Wait for the cluster's threads that have not ended. Unless RELAXED, they then see each other's writes."""
    cluster_arrive(RELAXED)
    cluster_wait()


@jit
def mapa(address, rank):
    """Return the address by which this CTA reaches `address` in the shared memory of the cluster's CTA `rank`."""
    TEXT: gl.constexpr = "mapa.shared::cluster.u32 $0, $1, $2;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r", [address, rank], gl.int32, True, 1)


@jit
def st_shared_cluster_v4(address, words):
    operands = [address, words[0], words[1], words[2], words[3]]
    _asm("st.shared::cluster.v4.b32 [$1], {$2, $3, $4, $5}; // $0", "=r,r,r,r,r,r", operands)


@jit
def mbarrier_expect_tx(barrier, size, pred):
    """Arrive, and have the phase also wait for `size` bytes from TMA."""
    _asm("@$3 mbarrier.arrive.expect_tx.shared.b64 _, [$1], $2; // $0", "=r,r,r,b", [barrier, size, pred])


@constexpr_function
def _tensor_map_text(kernel, index):
    return f"cvta.param.u64 $0, {kernel}_param_{5 * index};"  # each is followed by two sizes and two strides


@jit
def tensor_map(KERNEL: gl.constexpr, INDEX: gl.constexpr):
    """Return the address of a TMA descriptor. The kernel's parameters must begin with these, all of matrices."""
    return gl.inline_asm_elementwise(_tensor_map_text(KERNEL, INDEX), "=l", [], gl.int64, True, 1)


@jit
def prefetch_tensor_map(tensor_map):
    _asm("prefetch.tensormap [$1]; // $0", "=r,l", [tensor_map])


@jit
def tma_load(address, tensor_map, row, column, barrier, pred):
    """Load a box in each thread where `pred` holds. A warp issues them one after another."""
    FORM: gl.constexpr = "@$6 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands = [address, tensor_map, column, row, barrier, pred]
    _asm(FORM + " [$1], [$2, {$3, $4}], [$5]; // $0", "=r,r,l,r,r,r,b", operands)


@jit
def fence_mbarrier_init():
    """Let a relaxed `cluster_arrive` publish the mbarriers that this thread has initialised."""
    _asm("fence.mbarrier_init.release.cluster; // $0", "=r", [])
