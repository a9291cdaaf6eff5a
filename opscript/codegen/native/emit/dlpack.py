"""The structs of the generated C header, as native code reads and makes them: `DLTensor` and `opscript_call`."""

from __future__ import annotations

from opscript.codegen.native.llvm import NULL, Function, Module, Val, i64
from opscript.ops.library.c_types import DLPACK_DTYPES
from opscript.types.dtypes import DType

# Byte offsets in a DLTensor. The rank and the dtype share a word.
DATA, DEVICE, RANK, DTYPE, SHAPE, STRIDES, BYTE_OFFSET, TENSOR_BYTES = 0, 8, 16, 20, 24, 32, 40, 48
CPU = 1
LINK_BYTES = 16  # before a tensor of our own allocator
# In a call: `allocate` and the message, then our own list of what was allocated.
MESSAGE, MESSAGE_BYTES, ALLOCATIONS, CALL_BYTES = 8, 256, 264, 272


def packed_dtype(dtype: DType) -> int:
    code, bits = DLPACK_DTYPES[dtype.name]
    return code | bits << 8 | 1 << 16


def rank_and_dtype(rank: int, dtype: DType) -> int:
    return rank | packed_dtype(dtype) << 32


def start_call(f: Function, call: Val) -> None:
    for value, at in ((Val("ptr", f"@{allocator(f.module)}"), 0), (i64(0), MESSAGE), (NULL, ALLOCATIONS)):
        f.store(value, call, at)


def free_allocations(f: Function, call: Val) -> None:
    with f.forever() as end:
        f.jump_if(f.compare("eq", block := f.load("ptr", call, ALLOCATIONS), NULL), end, "")
        f.store(f.load("ptr", block), call, ALLOCATIONS)
        f.call("void", "free", block)


def allocator(module: Module) -> str:
    """One block for each tensor: a link to the one before, the DLTensor, its shape and strides, then the data."""
    f = Function(module, "ptr")
    call, dtype, short_rank, shape = f.parameter("ptr"), f.parameter("ptr"), f.parameter("i32"), f.parameter("ptr")
    rank, refuse = f.convert("sext", short_rank, "i64"), f.label()
    f.jump_if(f.compare("ugt", rank, 64), refuse)
    total = f.variable(f.binary("lshr", f.convert("zext", f.load("i8", dtype, 1), "i64"), 3))
    with f.count(i64(0), rank) as dim:
        pair = f.call(
            "{i64, i1}", "llvm.smul.with.overflow.i64", total.get(), size := f.load("i64", f.offset(shape, dim, "i64"))
        )
        f.jump_if(f.binary("or", f.op("i1", f"extractvalue {pair}, 1"), f.compare("slt", size, 0)), refuse)
        total.set(f.op("i64", f"extractvalue {pair}, 0"))
    header = f.binary("add", f.binary("mul", rank, 16), LINK_BYTES + TENSOR_BYTES)
    f.jump_if(f.compare("eq", block := f.call("ptr", "malloc", f.binary("add", header, total.get())), NULL), refuse)
    f.store(f.load("ptr", call, ALLOCATIONS), block)
    f.store(block, call, ALLOCATIONS)
    tensor = f.offset(block, LINK_BYTES)
    own_shape = f.offset(tensor, TENSOR_BYTES)
    strides, step = f.offset(own_shape, rank, "i64"), f.variable(i64(1))
    with f.count(i64(0), rank) as turn:
        dim = f.binary("sub", f.binary("sub", rank, 1), turn)
        f.store(size := f.load("i64", f.offset(shape, dim, "i64")), f.offset(own_shape, dim, "i64"))
        f.store(step.get(), f.offset(strides, dim, "i64"))
        step.set(f.binary("mul", step.get(), size))
    fields = {0: f.offset(block, header), 8: i64(CPU), 16: short_rank, 20: f.load("i32", dtype, align=1)}
    for at, value in {**fields, 24: own_shape, 32: strides, 40: i64(0)}.items():
        f.store(value, tensor, at)
    f.finish(f"ret {tensor}")
    f.place(refuse)
    f.do("ret ptr null")
    return module.add(f)
