"""The small number formats, the packers and the cache writer."""

import itertools
import math

import pytest
import torch
from support.golden import golden_case
from support.kernels import DEVICE, fenced, generator, kernel

from floorline import ops
from floorline.kernels.formats import numbers
from floorline.kernels.formats.mla import TOKEN_BYTES, codes_and_scales

BYTES = torch.arange(256, dtype=torch.uint8)
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
each_format = pytest.mark.parametrize("format", ["fp8", "fp4"])
each_layout = pytest.mark.parametrize("layout", ["interleaved", "split"])
EACH_PAIR = [*itertools.product(["fp8", "fp4"], ["interleaved", "split"]), ("v4", "split")]


def stored(kv, format, layout="interleaved"):
    """Return one page that the kernel wrote."""
    cache = torch.zeros(1, len(kv), TOKEN_BYTES[format], dtype=torch.uint8, device=DEVICE)
    with kernel():
        ops.store_mla_kv(kv, cache, torch.arange(len(kv), device=DEVICE), layout=layout)
    return cache[0]


def test_every_code_comes_back():
    assert numbers.decode_e2m1(BYTES[:8] | 0x80).tolist() == [each for value in E2M1 for each in (value, -0.0)]
    assert numbers.decode_ue8m0(BYTES[:255]).tolist() == [2.0 ** (code - 127) for code in range(255)]
    assert torch.equal(numbers.encode_e2m1(numbers.decode_e2m1(BYTES)), BYTES)
    assert torch.equal(numbers.encode_ue8m0(numbers.decode_ue8m0(BYTES)), BYTES)
    assert torch.equal(numbers.encode_e4m3(numbers.decode_e4m3(BYTES[:255])), BYTES[:255])


def test_rounding_and_saturation():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -math.inf])
    assert numbers.decode_e2m1(numbers.encode_e2m1(ties)).tolist() == [0, 1, 1, 2, 2, 4, 4, -6]
    assert numbers.decode_e4m3(numbers.encode_e4m3(torch.tensor([17, 19, 1e9, -math.inf]))).tolist() == [
        16,
        20,
        448,
        -448,
    ]
    rounded_up = numbers.decode_ue8m0(numbers.encode_ue8m0(torch.tensor([0, 1, 1 + 2**-23, -3])))
    assert rounded_up.tolist() == [2.0**-127, 1, 2, 4]


@each_format
@pytest.mark.parametrize("case", range(3))
def test_golden_bytes(case, format):
    t, _ = golden_case("mixed_mla", f"c{case}")
    kv, wanted = t[f"kv{format[-1]}"], t[f"packed{format[-1]}"]
    assert torch.equal(ops.pack_mla_kv(kv, format), wanted)
    assert torch.equal(stored(kv, format), wanted)


@each_format
@each_layout
def test_unpacking_is_within_half_a_step(format, layout):
    kv = torch.randn(2, 5, 512, generator=generator(), device=DEVICE)
    packed = ops.pack_mla_kv(kv, format, layout=layout)
    error = (ops.unpack_mla_kv(packed, layout=layout) - kv).abs()
    amax = kv.unflatten(2, (-1, 16)).abs().amax(3).repeat_interleave(16, 2)
    assert (error <= (kv.abs() / 16 + 2**-15 if format == "fp8" else amax / 6 * 1.07)).all()
    codes = 512 if format == "fp8" else 256
    start = codes * (5 if layout == "split" else 1)
    assert torch.equal(packed[1].flatten()[start : start + 16], ops.pack_mla_kv(kv[1], format)[0, codes : codes + 16])


def test_v4s_bytes():
    """Two tokens of 448 codes and 64 bf16 values, and then eight scale bytes for each."""
    kv = torch.zeros(2, 512, device=DEVICE)
    kv[0, 0], kv[0, 65], kv[1, 447], kv[1, 448] = 448, -450, 1, 1.5
    wanted = torch.zeros(2 * 584, dtype=torch.uint8, device=DEVICE)
    wanted[[0, 65, 576 + 447, 576 + 448, 576 + 449]] = wanted.new_tensor([0x7E, 0xF6, 0x78, 0xC0, 0x3F])
    wanted[2 * 576 :] = wanted.new_tensor([127, 128, *[105] * 5, 0, *[105] * 6, 119, 0])  # 2^-22 is up2(1e-4 / 448)
    assert torch.equal(ops.pack_mla_kv(kv, "v4", layout="split").flatten(), wanted)
    assert torch.equal(ops.unpack_mla_kv(wanted.view(2, 584), layout="split"), kv.clamp(min=-448).bfloat16())


@pytest.mark.parametrize("format", TOKEN_BYTES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_kernel_has_the_packers_bits(format, dtype):
    """On every bf16 there is, in order and shuffled, and on values that are full of ties."""
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=DEVICE).view(torch.bfloat16)
    shuffled = every[torch.randperm(2**16, generator=generator(), device=DEVICE)]
    ties = torch.randint(-24, 25, (2**15,), generator=generator(), device=DEVICE) / 4
    spread = (
        torch.randn(64, 512, generator=generator(), device=DEVICE) * torch.logspace(-4, 4, 64, device=DEVICE)[:, None]
    )
    kv = torch.cat([each.view(-1, 512).to(dtype) for each in (every, shuffled, ties, spread)])
    assert torch.equal(stored(kv, format, "split"), ops.pack_mla_kv(kv, format, layout="split"))


@pytest.mark.parametrize(("format", "layout"), EACH_PAIR)
@pytest.mark.parametrize("pinned", [kernel, lambda: ops.use("reference")], ids=["kernel", "reference"])
def test_only_the_given_slots_change(format, layout, pinned):
    old, new = (
        torch.randn(shape, generator=generator(i), device=DEVICE) for i, shape in enumerate([(3, 5, 512), (7, 512)])
    )
    cache, intact = fenced(ops.pack_mla_kv(old, format, layout=layout), gap=3)
    slots = torch.tensor([14, -1, 0, 15, 7, 2**40, -(2**40)], device=DEVICE)
    with pinned():
        ops.store_mla_kv(fenced(new)[0], cache, slots, layout=layout)
        ops.store_mla_kv(new[:0], cache, slots[:0].int(), layout=layout)
    old.flatten(0, 1)[[14, 0, 7]] = new[[0, 2, 4]]
    assert torch.equal(cache, ops.pack_mla_kv(old, format, layout=layout))
    assert intact()


@each_format
def test_a_group_that_is_not_finite_unpacks_as_nan(format):
    kv = torch.ones(1, 512, device=DEVICE)
    kv[0, 3], kv[0, 511] = math.nan, -math.inf
    group = 32 if format == "fp8" else 16
    assert ops.unpack_mla_kv(stored(kv, format))[0].isnan().tolist() == [
        not group <= i < 512 - group for i in range(512)
    ]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_storing_compiles_whole(backend):
    kv, slots = torch.randn(2, 512, device=DEVICE), torch.tensor([1, 0], device=DEVICE)
    cache = torch.zeros(1, 2, 288, dtype=torch.uint8, device=DEVICE)
    with kernel():
        torch.compile(ops.store_mla_kv, fullgraph=True, backend=backend)(kv, cache, slots)
    assert torch.equal(cache[0], ops.pack_mla_kv(kv.flip(0), "fp4"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda kv, cache, slots: ops.pack_mla_kv(kv, "int8"), "format: must be 'fp8' or 'fp4'"),
        (lambda kv, cache, slots: ops.pack_mla_kv(kv[:, :64], "fp8"), r"kv: shape must be \[..., P, 512\]"),
        (lambda kv, cache, slots: ops.pack_mla_kv([1.0], "fp8"), "kv: must be a torch.Tensor"),
        (lambda kv, cache, slots: ops.unpack_mla_kv(cache.int()), "cache: dtype must be uint8, got int32"),
        (lambda kv, cache, slots: ops.unpack_mla_kv(cache, layout="rows"), "layout: must be"),
        (lambda kv, cache, slots: ops.pack_mla_kv(kv, "v4"), "layout: .* always split"),
        (lambda kv, cache, slots: ops.store_mla_kv(kv, cache.new_zeros(1, 2, 584), slots), "layout: .* always split"),
        (lambda kv, cache, slots: ops.store_mla_kv(kv, None, slots), "cache: must be a dense torch.Tensor"),
        (lambda kv, cache, slots: ops.store_mla_kv(kv, cache.view(2, 6, 264), slots), "cache: shape must be"),
        (lambda kv, cache, slots: ops.store_mla_kv(kv, cache[:1].expand(2, -1, -1), slots), "cache: elements overlap"),
        (lambda kv, cache, slots: ops.store_mla_kv(kv, cache, slots[:1]), r"slots: shape must be \[2\]"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.zeros(2, 512), torch.zeros(2, 3, 528, dtype=torch.uint8), torch.arange(2))


@pytest.mark.gpu
def test_slots_past_4_gib_in_a_graph():
    cache = torch.empty(2**32 // (256 * 288) + 2, 256, 288, dtype=torch.uint8, device=DEVICE)
    kv, slots = torch.zeros(1, 512, device=DEVICE), torch.tensor([-1], dtype=torch.int32, device=DEVICE)
    ops.warmup(ops.store_mla_kv, kv, cache, slots, layout="split")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ops.store_mla_kv(kv, cache, slots, layout="split")
    kv.normal_()
    slots.fill_(len(cache) * 256 - 1)
    graph.replay()
    assert torch.equal(
        torch.cat([part[-1, -1:] for part in codes_and_scales(cache, "split")], 1), ops.pack_mla_kv(kv, "fp4")
    )
