# mypy: allow-untyped-defs, disable-error-code="assignment"
# ruff: noqa: RUF005
"""Moving tuples of registers to and from memory, at constant offsets. As in `ptx.py`, a scalar is a thread's own."""

from floorline.kernels.runtime.gluon import constexpr_function, gl, jit


@constexpr_function
def repeated(item, count):
    return (item,) * count


@constexpr_function
def _ptx(template, first, count, offset=0):
    """Fill in an instruction that moves `count` words, which are its operands from `first` on."""
    words = ", ".join(f"${first + i}" for i in range(count))
    suffix, words = (f".v{count}", "{" + words + "}") if count > 1 else ("", words)
    return template.format(v=suffix, words=words, count=count, offset=offset)


@constexpr_function
def _constraints(results, others, words):
    return ",".join(["=r"] * results + [others] + ["r"] * words)


@jit
def ld_shared(address, OFFSET: gl.constexpr, WORDS: gl.constexpr, DTYPE: gl.constexpr = gl.int32):
    """Return a tuple of one, two or four words."""
    TEXT: gl.constexpr = _ptx("ld.shared{v}.b32 {words}, [${count} + {offset}];", 0, WORDS, OFFSET)
    return gl.inline_asm_elementwise(TEXT, _constraints(WORDS, "r", 0), [address], repeated(DTYPE, WORDS), False, 1)


@jit
def ld_shared_u8(address, OFFSET: gl.constexpr):
    return gl.inline_asm_elementwise("ld.shared.u8 $0, [$1 + $2];", "=r,r,n", [address, OFFSET], gl.int32, False, 1)


@jit
def st_shared_u8(address, value):
    gl.inline_asm_elementwise("st.shared.u8 [$1], $2; // $0", "=r,r,r", [address, value], gl.int32, False, 1)


@jit
def st_shared(address, OFFSET: gl.constexpr, words):
    TEXT: gl.constexpr = _ptx("st.shared{v}.b32 [$1 + {offset}], {words}; // $0", 2, len(words), OFFSET)
    gl.inline_asm_elementwise(TEXT, _constraints(1, "r", len(words)), (address,) + words, gl.int32, False, 1)


@jit
def st_async(address, words, barrier):
    """Send words to an address from `mapa`, and count their bytes on that CTA's `barrier`."""
    FORM: gl.constexpr = "st.async.shared::cluster.mbarrier::complete_tx::bytes"
    TEXT: gl.constexpr = _ptx(FORM + "{v}.b32 [$1], {words}, [$2]; // $0", 3, len(words))
    gl.inline_asm_elementwise(TEXT, _constraints(1, "r,r", len(words)), (address, barrier) + words, gl.int32, False, 1)


@constexpr_function
def _cp_async_ptx(size, offset):
    copy = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$1 + {offset}], [$2 + {offset}], {size}, skip;"
    return f"{{ .reg .pred skip; not.pred skip, $3; @$4 {copy} }} // $0"


@jit
def cp_async(target, source, OFFSET: gl.constexpr, BYTES: gl.constexpr, valid, pred):
    """Start a copy where `pred` holds, of zeros unless `valid`. OFFSET applies to both addresses."""
    operands = [target, source, gl.to_tensor(valid), gl.to_tensor(pred)]
    gl.inline_asm_elementwise(_cp_async_ptx(BYTES, OFFSET), "=r,r,l,b,b", operands, gl.int32, is_pure=False, pack=1)


@jit
def prefetch_line(address, pred):
    """Fetch a global address into L2."""
    gl.inline_asm_elementwise("@$2 prefetch.global.L2 [$1]; // $0", "=r,l,b", [address, pred], gl.int32, False, 1)


@jit
def prefetch_bytes(address, BYTES: gl.constexpr, pred):
    """Fetch an aligned range into L2. A warp's lanes take their turns."""
    TEXT: gl.constexpr = "@$3 cp.async.bulk.prefetch.L2.global [$1], $2; // $0"
    gl.inline_asm_elementwise(TEXT, "=r,l,n,b", [address, BYTES, pred], gl.int32, False, 1)


@jit
def ld_global_or(address, pred, other):
    """Load a word where `pred` holds. The result is not waited for until it is used."""
    TEXT: gl.constexpr = "mov.b32 $0, $3; @$2 ld.global.b32 $0, [$1];"
    return gl.inline_asm_elementwise(TEXT, "=&r,l,b,r", [address, pred, gl.to_tensor(other)], gl.int32, False, 1)
