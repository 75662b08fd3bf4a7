# mypy: allow-untyped-defs
"""PTX for bulk copies, clusters and `wgmma`s of any width. As in `ptx.py`, a scalar may differ between threads."""

from floorline.kernels.parts import ptx
from floorline.kernels.parts.ptx import _asm
from floorline.kernels.runtime.gluon import constexpr_function, gl, jit


@constexpr_function
def in_every_cta(ctas):
    """Return the `cga_layout` of a matrix of which each CTA of a cluster has its own copy."""
    return [[0, 0]] * (ctas.bit_length() - 1)


@constexpr_function
def _word_layouts(warps, ctas):
    cga = in_every_cta(ctas)
    return gl.SwizzledSharedLayout(1, 1, 1, [1, 0], cga), gl.BlockedLayout([1, 1], [1, 32], [warps, 1], [1, 0], cga)


@jit
def allocate_shared(BYTES: gl.constexpr):
    """Give the kernel its only allocation, which `ptx.shared_base` addresses. Its last 128 bytes are not for use."""
    LAYOUTS: gl.constexpr = _word_layouts(gl.num_warps(), gl.num_ctas())
    smem = gl.allocate_shared_memory(gl.int32, [BYTES // 128, 1, 32], LAYOUTS[0])
    # One store goes through Gluon, which otherwise sees no use of shared memory and declares none.
    zeros = gl.full([1, 32], 0, gl.int32, LAYOUTS[1])
    smem.index(BYTES // 128 - 1).store(zeros)
    return smem


@jit
def fence_mbarrier_init():
    _asm("fence.mbarrier_init.release.cluster; // $0", "=r", [])


@jit
def mbarrier_expect_tx(barrier, size, pred):
    """Arrive, and have the phase also wait for `size` bytes of bulk copies."""
    _asm("@$3 mbarrier.arrive.expect_tx.shared.b64 _, [$1], $2; // $0", "=r,r,r,b", [barrier, size, pred])


@jit
def cp_async_bulk(address, source, size, barrier, pred, policy):
    """Copy `size` bytes from global to shared memory. Both addresses and the size must be multiples of 16."""
    FORM: gl.constexpr = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands = [address, source, size, barrier, pred, policy]
    if policy == 0:
        _asm("@$5 " + FORM + " [$1], [$2], $3, [$4]; // $0", "=r,r,l,r,r,b,l", operands)
    else:
        _asm("@$5 " + FORM + ".L2::cache_hint [$1], [$2], $3, [$4], $6; // $0", "=r,r,l,r,r,b,l", operands)


@jit
def cp_async_bulk_prefetch(source, size, pred):
    _asm("@$3 cp.async.bulk.prefetch.L2.global [$1], $2; // $0", "=r,l,r,b", [source, size, pred])


@jit
def l2_policy(EVICT: gl.constexpr):
    """Return the cache hint for `evict_first` or `evict_normal`."""
    TEXT: gl.constexpr = "createpolicy.fractional.L2::" + EVICT + ".b64 $0, 1.0;"
    return gl.inline_asm_elementwise(TEXT, "=l", [], gl.int64, is_pure=True, pack=1)


@jit
def st_global_b16(target, value, pred):
    _asm("@$3 st.global.b16 [$1], $2; // $0", "=r,l,h,b", [target.to(gl.int64), value, pred])


@jit
def st_global_v4(target, words, pred):
    operands = [target.to(gl.int64), words[0], words[1], words[2], words[3], pred]
    _asm("@$6 st.global.v4.b32 [$1], {$2, $3, $4, $5}; // $0", "=r,l,r,r,r,r,b", operands)


@jit
def st_shared_v4(address, words):
    _asm(
        "st.shared.v4.b32 [$1], {$2, $3, $4, $5}; // $0",
        "=r" + ",r" * 5,
        [address, words[0], words[1], words[2], words[3]],
    )


@jit
def stmatrix_x4(address, words):
    TEXT: gl.constexpr = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$1], {$2, $3, $4, $5}; // $0"
    _asm(TEXT, "=r,r,r,r,r,r", [address, words[0], words[1], words[2], words[3]])


@jit
def unpack(word, DTYPE: gl.constexpr):
    """Return the two 16-bit floats of a word, in fp32."""
    if gl.bfloat16 == DTYPE:
        return (word << 16).to(gl.float32, bitcast=True), (word & -65536).to(gl.float32, bitcast=True)
    else:
        TEXT: gl.constexpr = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
        return gl.inline_asm_elementwise(TEXT, "=r,=r,r", [word], (gl.float32, gl.float32), True, 1)


@constexpr_function
def type_name(dtype):
    return "bf16" if dtype.is_bf16() else "f16"


@jit
def pack(low, high, DTYPE: gl.constexpr):
    """Round two fp32 values to 16 bits each, in one word."""
    TEXT: gl.constexpr = "cvt.rn." + type_name(DTYPE) + "x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r", [low, high], gl.int32, True, 1)


@jit
def cluster_rank():
    return gl.inline_asm_elementwise("mov.u32 $0, %cluster_ctarank;", "=r", [], gl.int32, True, 1)


@jit
def cluster_arrive(RELAXED: gl.constexpr = False):
    _asm("barrier.cluster.arrive" + (".relaxed" if RELAXED else "") + "; // $0", "=r", [])


@jit
def cluster_wait():
    _asm("barrier.cluster.wait; // $0", "=r", [])


@jit
def mapa(address, rank):
    """Return the address by which this CTA reaches `address` in the shared memory of the cluster's CTA `rank`."""
    return gl.inline_asm_elementwise(
        "mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r", [address, rank], gl.int32, True, 1
    )


@jit
def mbarrier_arrive_cluster(barrier, pred):
    _asm("@$2 mbarrier.arrive.shared::cluster.b64 _, [$1]; // $0", "=r,r,b", [barrier, pred])


@jit
def ld_shared_cluster_v4(address):
    return ptx._asm_x4("ld.shared::cluster.v4.b32 {$0, $1, $2, $3}, [$4];", "r", [address], ptx._FLOATS)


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
def tma_prefetch(tensor_map, row, column, pred):
    TEXT: gl.constexpr = "@$4 cp.async.bulk.prefetch.tensor.2d.L2.global [$1, {$2, $3}]; // $0"
    _asm(TEXT, "=r,l,r,r,b", [tensor_map, column, row, pred])


@jit
def tma_load(address, tensor_map, row, column, barrier, pred, policy, MULTICAST: gl.constexpr):
    """Load a box. With MULTICAST, it goes to `address` in both CTAs of a pair, and counts at `barrier` in each."""
    FORM: gl.constexpr = "@$6 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    A: gl.constexpr = FORM + (".multicast::cluster" if MULTICAST else "")
    B: gl.constexpr = " [$1], [$2, {$3, $4}], [$5]" + (", 3" if MULTICAST else "")
    if policy == 0:
        _asm(A + B + "; // $0", "=r,r,l,r,r,r,b,l", [address, tensor_map, column, row, barrier, pred, policy])
    else:
        _asm(
            A + ".L2::cache_hint" + B + ", $7; // $0",
            "=r,r,l,r,r,r,b,l",
            [address, tensor_map, column, row, barrier, pred, policy],
        )


@jit
def tma_load2(address, tensor_map, row, column, barrier, pred, MULTICAST: gl.constexpr):
    FORM: gl.constexpr = "@$6 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    REST: gl.constexpr = (
        ".multicast::cluster [$1], [$2, {$3, $4}], [$5], 3" if MULTICAST else " [$1], [$2, {$3, $4}], [$5]"
    )
    _asm(FORM + REST + "; // $0", "=r,r,l,r,r,r,b", [address, tensor_map, column, row, barrier, pred])


@jit
def st_shared_cluster_v4(address, words):
    operands = [address, words[0], words[1], words[2], words[3]]
    _asm("st.shared::cluster.v4.b32 [$1], {$2, $3, $4, $5}; // $0", "=r,r,r,r,r,r", operands)


@jit
def st_global_b32(target, word, pred):
    _asm("@$3 st.global.b32 [$1], $2; // $0", "=r,l,r,b", [target.to(gl.int64), word, pred])


@jit
def exit():
    _asm("exit; // $0", "=r", [])
