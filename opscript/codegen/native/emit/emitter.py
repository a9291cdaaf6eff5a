"""Expressions as LLVM instructions. Arithmetic takes scalars and vectors alike; a target adds its vector memory."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from opscript.codegen.native import llvm
from opscript.codegen.native.expressions import Access, ComplexPart, Expr, Unsupported, cast, walk
from opscript.codegen.native.llvm import UNLIKELY, Function, Val, i64, vector_of
from opscript.codegen.native.plan import Home, Storage, stride_along
from opscript.codegen.native.plan.storage import sign_tested
from opscript.types import dtypes, sizes
from opscript.types.dtypes import DType
from opscript.types.sizes import Size, Symbol

_FLOAT_PREDICATES = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}
# By kind of dtype: floats, signed integers, the rest.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "", ""),
    "quotient": ("", "sdiv", "udiv"),
    "rest": ("", "srem", "urem"),
    "lshift": ("", "shl", "shl"),
    "rshift": ("", "ashr", "lshr"),
    **{name: ("", name, name) for name in ("and", "or", "xor")},
}


class Environment(Protocol):
    def symbol(self, symbol: Symbol, type_: str) -> Val: ...

    def pointer(self, storage: Storage) -> Val: ...


class Point(NamedTuple):
    """Where in a nest: the loops' indices, and the stretch of the vector axis that the lanes cover."""

    indices: Mapping[Symbol, Size] = {}
    axis: Symbol | None = None
    lanes: int = 0
    active: int | Val = 0  # how many lanes count, or a mask of them

    @property
    def is_full(self) -> bool:
        return self.active == self.lanes

    def at(self, index: Symbol | None, value: Size) -> Point:
        return self if index is None else self._replace(indices={**self.indices, index: value})


class Emitter:
    """Emits one straight run of code: what it has computed once, it reuses."""

    def __init__(self, f: Function, environment: Environment) -> None:
        self.f, self.environment = f, environment
        self._values: dict[Any, Val] = {}
        self._sizes: dict[Size, Val] = {}

    def _key(self, expr: Expr, point: Point) -> object:
        symbols = expr.symbols
        return expr, *[value for index, value in point.indices.items() if index in symbols]

    def provide(self, expr: Expr, point: Point, value: Val) -> None:
        self._values[self._key(expr, point)] = value

    def value(self, root: Expr, point: Point = Point()) -> Val:  # noqa: B008
        """A vector if it varies along the point's axis, else a scalar."""
        values, pending = self._values, [(root, wanted := self._key(root, point))]
        while pending:
            expr, key = pending[-1]
            if key not in values:
                keys = [self._key(arg, point) for arg in expr.args]
                if missing := [each for each in zip(expr.args, keys) if each[1] not in values]:
                    pending += reversed(missing)
                    continue
                values[key] = self._compute(expr, [values[each] for each in keys], point)
            pending.pop()
        return values[wanted]

    def prepare(self, roots: Sequence[Expr], points: Sequence[Point]) -> None:
        """Compute at all the points in step, so that the processor has several chains of work within reach."""
        for expr in walk(roots, lambda each: self._key(each, points[0]) not in self._values):
            for point in points:
                self.value(expr, point)

    def size(self, size: Size) -> Val:
        if isinstance(size, int):
            if not -(2**63) <= size < 2**63:
                raise Unsupported("a size does not fit in 64 bits")
            return i64(size)
        if size not in self._sizes:
            products = [
                functools.reduce(
                    functools.partial(self.f.binary, "mul"),
                    [*map(self._atom, monomial), *[self.size(factor)] * (factor != 1 or not monomial)],
                )
                for monomial, factor in sizes.terms(size).items()
            ]
            self._sizes[size] = functools.reduce(functools.partial(self.f.binary, "add"), products)
        return self._sizes[size]

    def _atom(self, atom: sizes.Atom) -> Val:
        f = self.f
        if isinstance(atom, Symbol):
            return self.environment.symbol(atom, "i64")
        if (index := sign_tested(atom)) is not None:
            return f.binary("lshr", self.size(index), 63)
        left, right = self.size(atom.left), self.size(atom.right)
        if atom.name in ("min", "max"):
            return f.intrinsic(f"s{atom.name}", left, right)
        if sizes.bounds(atom.right)[0] < 1:  # a check rules this out, but it may come later
            right = f.intrinsic("smax", right, i64(1))
        if sizes.bounds(atom.left)[0] >= 0:
            return f.binary("udiv" if atom.name == "floordiv" else "urem", left, right)
        rest = f.binary("srem", left, right)
        sign = f.binary("ashr", rest, 63)
        if atom.name == "mod":
            return f.binary("add", rest, f.binary("and", sign, right))
        return f.binary("add", f.binary("sdiv", left, right), sign)

    def _compute(self, expr: Expr, operands: list[Val], point: Point) -> Val:
        f, op, dtype = self.f, expr.op, expr.dtype
        if dtype.kind == "c":
            raise Unsupported("native code cannot do this with complex numbers")
        match op:
            case "const" if dtypes.is_bfloat16(dtype):
                return Val("i16", str(np.array(expr.data, dtype).view(np.int16)))
            case "const":
                return llvm.literal(expr.data, dtype)
            case "variable":
                return self.environment.symbol(expr.data, llvm.register_type(dtype))
            case "size":
                first = self.size(sizes.substitute(expr.data, point.indices))
                if point.axis not in expr.symbols:
                    return first
                return f.binary("add", f.splat(first, point.lanes), self._steps(expr.data, point))
            case "load":
                return self.load(expr.data, point, *operands)
        lanes = max(operand.lanes for operand in operands)
        operands = [
            operand if op == "select" and at == 0 else f.splat(operand, lanes) for at, operand in enumerate(operands)
        ]
        if dtypes.is_bfloat16(source := expr.args[0].dtype) and op not in ("cast", "placed"):
            wide = [cast(arg, dtypes.FLOAT32) for arg in expr.args]
            single = Expr(op, dtypes.for_arithmetic(dtype), *wide, data=expr.data)
            found = self._compute(single, [self.convert(x, source, dtypes.FLOAT32) for x in operands], point)
            return self.convert(found, single.dtype, dtype)
        kind = source.kind
        if op in _FLOAT_PREDICATES:
            predicate = op if op in ("eq", "ne") else ("s" if kind == "i" else "u") + op
            return f.compare(_FLOAT_PREDICATES[op] if kind == "f" else predicate, *operands)
        if op in _INSTRUCTIONS:
            if not (name := _INSTRUCTIONS[op]["fi".find(kind)]):
                raise Unsupported(f"native code has no {op} of {dtype}")
            found = f.binary(name, *operands)
            return f.op(found.type, f"freeze {found}") if op.endswith("shift") else found
        result: Val = getattr(self, f"_{op}")(expr, *operands)
        return result

    def _select(self, expr: Expr, *operands: Val) -> Val:
        return self.f.select(*operands)

    def _placed(self, expr: Expr, value: Val, offset: Val) -> Val:
        return value

    def _neg(self, expr: Expr, x: Val) -> Val:
        return self.f.op(x.type, f"fneg {x}" if expr.dtype.kind == "f" else f"sub {x.type} zeroinitializer, {x.text}")

    def _within(self, expr: Expr, index: Val, count: Val) -> Val:
        return self.f.compare("ult", index, count)

    def _bitcast(self, expr: Expr, x: Val) -> Val:
        return self.f.convert("bitcast", x, llvm.register_type(expr.dtype))

    def _intrinsic(self, expr: Expr, *operands: Val) -> Val:
        return self.f.intrinsic(expr.data, *operands)

    def _overflows(self, expr: Expr, x: Val, y: Val) -> Val:
        flag = llvm.vector("i1", x.lanes)
        pair = self.f.call(f"{{{x.type}, {flag}}}", f"llvm.s{expr.data}.with.overflow.{llvm.suffix(x.type)}", x, y)
        return self.f.op(flag, f"extractvalue {pair}, 1")

    def _gcd(self, expr: Expr, x: Val, y: Val) -> Val:
        f = self.f
        larger, smaller = f.variable(x), f.variable(y)
        with f.forever() as end:
            divisor = smaller.get()
            f.jump_if(f.compare("eq", divisor, 0), end, "")
            smaller.set(f.binary("urem", larger.get(), divisor))
            larger.set(divisor)
        return larger.get()

    def _power(self, expr: Expr, x: Val, y: Val) -> Val:
        """Of integers, by squaring until no lane has a bit of its exponent left."""
        f = self.f
        one = f.splat(Val(x.element, "1"), x.lanes)
        total, base, bits = map(f.variable, (one, x, y))
        with f.forever() as end:
            f.jump_unless(f.any(f.compare("ne", bits.get(), Val(y.type, "zeroinitializer"))), end, "")
            total.set(f.binary("mul", total.get(), f.select(f.convert("trunc", bits.get(), "i1"), base.get(), one)))
            base.set(f.binary("mul", base.get(), base.get()))
            bits.set(f.binary("lshr", bits.get(), one))
        return total.get()

    def _cast(self, expr: Expr, x: Val) -> Val:
        return self.convert(x, expr.args[0].dtype, expr.dtype)

    def convert(self, x: Val, source: DType, target: DType) -> Val:
        f, element, grows = self.f, llvm.register_type(target), target.itemsize > source.itemsize
        if dtypes.is_bfloat16(source):  # the upper half of a float32, which travels as an integer
            bits = f.binary("shl", f.convert("zext", x, "i32"), f.splat(llvm.i32(16), x.lanes))
            return self.convert(f.convert("bitcast", bits, "float"), dtypes.FLOAT32, target)
        if dtypes.is_bfloat16(target):
            return self._upper_half(self.convert(x, source, dtypes.FLOAT32))
        if source.kind == "f" and target.kind == "f":
            if source.itemsize == 8 and target.itemsize == 2:  # in one step, it is a call to a library
                x = f.convert("fptrunc", x, "float")
            return f.convert("fpext" if grows else "fptrunc", x, element)
        if source.kind == "f":  # out of range, this wraps as far as C compilers make it
            wide = f.convert(
                "fptoui" if target == np.uint64 else "fptosi",
                x,
                "i32" if target.itemsize < 4 or target == np.int32 else "i64",
            )
            return f.convert("trunc", f.op(wide.type, f"freeze {wide}"), element)
        if target.kind == "f":
            wide = f.convert(
                "sitofp" if source.kind == "i" else "uitofp", x, llvm.register_type(dtypes.for_arithmetic(target))
            )
            return f.convert("fptrunc", wide, element)
        return f.convert(
            "sext" if grows and source.kind == "i" else "zext" if grows or source.kind == "b" else "trunc", x, element
        )

    def _upper_half(self, x: Val) -> Val:
        """Of a float32, rounded to the nearest, or to the even one. Rounding must not make a NaN an infinity."""
        f, bits = self.f, self.f.convert("bitcast", x, "i32")
        sixteen, one, half, nan = (f.splat(llvm.i32(each), x.lanes) for each in (16, 1, 0x7FFF, 0x7FC0))
        bias = f.binary("add", f.binary("and", f.binary("lshr", bits, sixteen), one), half)
        rounded = f.binary("lshr", f.binary("add", bits, bias), sixteen)
        return f.convert("trunc", f.select(f.compare("uno", x, x), nan, rounded), "i16")

    def _libm(self, expr: Expr, *operands: Val) -> Val:
        f, element = self.f, operands[0].element
        if element not in ("float", "double"):
            raise Unsupported(f"native code has no {expr.data} of {expr.dtype}")
        if not operands[0].lanes:
            return self._call_libm(expr.data, *operands)
        result = f.variable(operands[0])
        with f.count(i64(0), i64(operands[0].lanes)) as lane:
            found = self._call_libm(expr.data, *(f.lane(operand, lane) for operand in operands))
            result.set(f.op(result.type, f"insertelement {result.get()}, {found}, {lane}"))
        return result.get()

    def _call_libm(self, name: str | ComplexPart, *operands: Val) -> Val:
        """Not by its own name: LLVM would swap in forms of its own, whose results may differ."""
        f, type_ = self.f, operands[0].type
        if isinstance(name, str):
            return f.call(type_, f"opscript.{name}{'f' * (type_ == 'float')}", *operands)
        both = f.call(
            "{double, double}", f"opscript.{name.function}", *(f.convert("fpext", x, "double") for x in operands)
        )
        return f.convert("fptrunc", f.op("double", f"extractvalue {both}, {name.position}"), type_)

    def _rare(self, expr: Expr, is_rare: Val, usual: Val, *operands: Val) -> Val:
        result = self.f.variable(usual)
        with self.f.when(self.f.any(is_rare), UNLIKELY):
            result.set(self.f.select(is_rare, self._libm(expr, *operands), usual))
        return result.get()

    def _scale(self, expr: Expr, x: Val, power: Val) -> Val:
        """x * 2**power, for a whole power that may be beyond the range of normal numbers."""
        f, width = self.f, expr.dtype.itemsize * 8

        def whole(number: int) -> Val:
            return f.splat(Val(f"i{width}", str(number)), x.lanes)

        info = np.finfo(expr.dtype)
        exponent = f.convert("sext", self.convert(power, expr.dtype, dtypes.INT32), f"i{width}")
        half = f.binary("ashr", exponent, whole(1))
        for part in (half, f.binary("sub", exponent, half)):
            bits = f.binary("shl", f.binary("add", part, whole(info.maxexp - 1)), whole(info.nmant))
            x = f.binary("fmul", x, f.convert("bitcast", bits, x.element))
        return x

    def _steps(self, address: Size, point: Point) -> Val:
        """How far each lane is from the first."""
        assert point.axis is not None
        stride = self.size(sizes.substitute(stride_along(address, point.axis), point.indices))
        return self.f.binary("mul", vector_of("i64", range(point.lanes)), self.f.splat(stride, point.lanes))

    def address(self, access: Access, point: Point) -> Val:
        place, element = sizes.substitute(access.address, point.indices), llvm.memory_type(access.storage.element)
        fixed = sizes.terms(place).get((), 0)
        base = self.f.offset(self.environment.pointer(access.storage), self.size(place - fixed), element)
        return self.f.offset(base, self.size(fixed), element) if fixed else base

    def load(self, access: Access, point: Point, indirect: Val | None = None) -> Val:
        f, dtype = self.f, access.storage.element
        element, pointer = llvm.memory_type(dtype), self.address(access, point)
        found = self._read(pointer if indirect is None else f.offset(pointer, indirect, element), access, point)
        return self.from_memory(found, dtype)

    def from_memory(self, found: Val, dtype: DType) -> Val:
        return self.f.compare("ne", found, Val(found.type, "zeroinitializer")) if dtype.kind == "b" else found

    def _read(self, pointer: Val, access: Access, point: Point) -> Val:
        dtype = access.storage.element
        found = self.f.load(llvm.memory_type(dtype), pointer, align=dtype.itemsize)
        self._confine(access.storage)
        return found

    def store(self, access: Access, value: Val, point: Point, indirect: Val | None = None) -> None:
        f, element = self.f, llvm.memory_type(access.storage.element)
        pointer = self.address(access, point)
        pointer = pointer if indirect is None else f.offset(pointer, indirect, element)
        self._write(pointer, f.convert("zext", value, element), access, point)

    def _write(self, pointer: Val, value: Val, access: Access, point: Point) -> None:
        self.f.store(value, pointer, align=access.storage.element.itemsize)
        self._confine(access.storage)

    def _confine(self, storage: Storage) -> None:
        """The caller's arrays overlap only if none of them is written. Temporaries take turns in the same memory."""
        is_apart = storage.home is Home.RESULT or (storage.is_external and storage.is_written)
        regions = self.f.module.regions
        self.f.confine(regions.setdefault(storage if is_apart else storage.is_external, len(regions)))
