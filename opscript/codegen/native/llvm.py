"""Writing LLVM IR as text. Variables are stack slots, which LLVM promotes to registers."""

from __future__ import annotations

import contextlib
import enum
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opscript.types.dtypes import DType

UNLIKELY = ', !prof !{!"branch_weights", i32 1, i32 100000}'
# !0 is for loops that are blocked already: to unroll or vectorise them would only take time. !3 is for the script's.
_LOOP_METADATA = """!0 = distinct !{!0, !1, !2}
!1 = !{!"llvm.loop.unroll.runtime.disable"}
!2 = !{!"llvm.loop.isvectorized", i32 1}
!3 = distinct !{!3, !1}"""


class Val(NamedTuple):
    type: str
    text: str

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    @property
    def lanes(self) -> int:
        """0 for a scalar."""
        return int(self.type[1:].partition(" ")[0]) if self.type[0] == "<" else 0

    @property
    def element(self) -> str:
        return self.type[:-1].rpartition(" ")[2] if self.lanes else self.type


NULL, TRUE, FALSE = Val("ptr", "null"), Val("i1", "true"), Val("i1", "false")


def i64(number: int) -> Val:
    return Val("i64", str(int(number)))


def i32(number: int) -> Val:
    return Val("i32", str(number))


def vector(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def vector_of(element: str, items: Sequence[object]) -> Val:
    return Val(vector(element, len(items)), f"<{', '.join(f'{element} {item}' for item in items)}>")


def register_type(dtype: DType) -> str:
    return "i1" if dtype.kind == "b" else memory_type(dtype)


def memory_type(dtype: DType) -> str:
    return {2: "half", 4: "float", 8: "double"}[dtype.itemsize] if dtype.kind == "f" else f"i{dtype.itemsize * 8}"


def literal(number: bool | int | float, dtype: DType) -> Val:
    if dtype.kind == "f":
        return Val(register_type(dtype), "0x" + struct.pack(">d", number).hex())
    return Val(register_type(dtype), str(int(number)))


def suffix(type_: str) -> str:
    """How an intrinsic's name spells a type."""
    value = Val(type_, "")
    element = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}.get(value.element, value.element)
    return f"v{value.lanes}{element}" if value.lanes else element


class Effort(enum.Enum):
    """How hard LLVM works on a function."""

    NONE = enum.auto()  # a tenth of the time, for code that hardly runs
    LIGHT = enum.auto()  # two fifths, for loops that are blocked already: registers, and the back end
    FULL = enum.auto()


class Binary(NamedTuple):
    """A module, compiled."""

    objects: list[bytes]
    imports: list[str]  # the functions and data that it leaves undefined


class Module:
    def __init__(self) -> None:
        self.effort = Effort.FULL  # for its exported functions
        self.efforts: dict[str, Effort] = {}  # for single functions, if it is long
        self.declarations: dict[str, str] = {}
        self.loop_metadata = _LOOP_METADATA
        self.regions: dict[object, int] = {}  # of memory, numbered in the order of their first use
        self._names: dict[str, str] = {}  # a function's text -> its name

    def add(self, function: Function, name: str | None = None, attributes: str = "") -> str:
        """Define a function. One with no name is internal, and is shared with any that has the same text."""
        header = f"({', '.join(function.signature)}) nounwind {attributes}"
        text = f"{header} {{\n" + "\n".join([*function.slots, *function.lines]) + "\n}"
        if name is None:
            key = function.result + text
            if key in self._names:
                return self._names[key]
            name = self._names[key] = f"f{len(self._names)}"
            self.declarations[name] = f"define internal {function.result} @{name}{text}"
        else:
            self.declarations[name] = f"define {function.result} @{name}{text}"
        return name

    @contextlib.contextmanager
    def define(self, name: str, result: str = "void") -> Iterator[Function]:
        """Write a function that other modules can call. One with a result must return it by itself."""
        function = Function(self, result)
        yield function
        function.do("ret void" if result == "void" else "unreachable")
        self.add(function, name)

    def export(self, name: str) -> None:
        self.declarations[name] = self.declarations[name].replace("define internal ", "define ", 1)

    def is_noinline(self, name: str) -> bool:
        return " noinline " in self.declarations[name].partition("\n")[0]

    def external(self, name: str) -> Val:
        """The address of an object that the process defines."""
        self.declarations.setdefault(name, f"@{name} = external global i8")
        return Val("ptr", f"@{name}")

    def string(self, text: str) -> Val:
        data = text.encode(errors="replace") + b"\0"
        name = self._names.setdefault(repr(data), f"s{len(self._names)}")
        escaped = "".join(f"\\{byte:02X}" for byte in data)
        self.declarations[name] = f'@{name} = private constant [{len(data)} x i8] c"{escaped}"'
        return Val("ptr", f"@{name}")

    def __str__(self) -> str:
        return "\n".join([*self.declarations.values(), self.loop_metadata])


class Function:
    def __init__(self, module: Module, result: str = "void") -> None:
        self.module, self.result = module, result
        self.signature: list[str] = []
        self.slots: list[str] = []
        self.lines: list[str] = []
        self._serial = itertools.count()

    def parameter(self, type_: str, attributes: str = "") -> Val:
        name = f"%p{len(self.signature)}"
        self.signature.append(f"{type_} {attributes} {name}")
        return Val(type_, name)

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def op(self, type_: str, instruction: str) -> Val:
        name = f"%v{next(self._serial)}"
        self.lines.append(f"{name} = {instruction}")
        return Val(type_, name)

    def binary(self, name: str, left: Val, right: Val | int) -> Val:
        return self.op(left.type, f"{name} {left}, {right if isinstance(right, int) else right.text}")

    def compare(self, name: str, left: Val, right: Val | int) -> Val:
        """`name` is a predicate of icmp, or of fcmp for floats."""
        kind = "fcmp" if left.element in ("half", "float", "double") else "icmp"
        other = right if isinstance(right, int) else right.text
        return self.op(vector("i1", left.lanes), f"{kind} {name} {left}, {other}")

    def select(self, condition: Val, then: Val, otherwise: Val) -> Val:
        return self.op(then.type, f"select {condition}, {then}, {otherwise}")

    def convert(self, name: str, value: Val, element: str) -> Val:
        type_ = vector(element, value.lanes)
        return value if type_ == value.type else self.op(type_, f"{name} {value} to {type_}")

    def shuffle(self, first: Val, second: Val | None, lanes: Sequence[int]) -> Val:
        other = second or Val(first.type, "zeroinitializer")
        return self.op(vector(first.element, len(lanes)), f"shufflevector {first}, {other}, {vector_of('i32', lanes)}")

    def splat(self, value: Val, lanes: int) -> Val:
        if value.lanes or not lanes:
            return value
        type_ = vector(value.type, lanes)
        if value.text[0] not in "%@":
            return Val(type_, f"splat ({value})")
        return self.shuffle(self.op(type_, f"insertelement {type_} poison, {value}, i32 0"), None, [0] * lanes)

    def lane(self, value: Val, index: int | Val) -> Val:
        return self.op(value.element, f"extractelement {value}, {i32(index) if isinstance(index, int) else index}")

    def bits(self, mask: Val) -> Val:
        """A vector of bools as an integer."""
        return self.op(f"i{mask.lanes}", f"bitcast {mask} to i{mask.lanes}") if mask.lanes else mask

    def any(self, mask: Val) -> Val:
        return self.compare("ne", self.bits(mask), 0)

    def call(self, result: str, name: str | Val, *arguments: Val) -> Val:
        """Call a function by pointer or by name, declaring it unless this module defines it."""
        if isinstance(name, str):
            types = ", ".join(argument.type.partition(" align")[0] for argument in arguments)
            self.module.declarations.setdefault(name, f"declare {result} @{name}({types})")
        call = f"call {result} {f'@{name}' if isinstance(name, str) else name.text}({', '.join(map(str, arguments))})"
        if result != "void":
            return self.op(result, call)
        self.do(call)
        return NULL

    def call_variadic(self, name: str, fixed: Sequence[Val], rest: Sequence[Val]) -> Val:
        """Call a function such as `printf`, which returns an int."""
        types = f"({', '.join(each.type for each in fixed)}, ...)"
        self.module.declarations.setdefault(name, f"declare i32 @{name}{types}")
        return self.op("i32", f"call i32 {types} @{name}({', '.join(map(str, [*fixed, *rest]))})")

    def intrinsic(self, name: str, *arguments: Val) -> Val:
        return self.call(arguments[0].type, f"llvm.{name}.{suffix(arguments[0].type)}", *arguments)

    def copy(self, target: Val, source: Val, size: Val) -> None:
        self.call("void", "llvm.memcpy.p0.p0.i64", target, source, size, FALSE)

    def offset(self, pointer: Val, count: Val | int, element: str = "i8") -> Val:
        count = i64(count) if isinstance(count, int) else count
        return self.op(vector("ptr", count.lanes), f"getelementptr {element}, {pointer}, {count}")

    def load(self, type_: str, pointer: Val, at: int = 0, align: int = 0) -> Val:
        pointer = self.offset(pointer, at) if at else pointer
        return self.op(type_, f"load {type_}, {pointer}" + f", align {align}" * bool(align))

    def store(self, value: Val, pointer: Val, at: int = 0, align: int = 0) -> None:
        self.do(f"store {value}, {self.offset(pointer, at) if at else pointer}" + f", align {align}" * bool(align))

    def confine(self, region: int) -> None:
        """Promise that the latest load or store meets none that is confined to another region of memory."""
        kind = f'!{{!"region {region}", !{{!"memory"}}, i64 0}}'
        self.lines[-1] += f", !tbaa !{{{kind}, {kind}, i64 0}}"

    def slot(self, type_: str, initial: str | None = None, align: int = 0) -> Val:
        """Memory on the stack. `initial` is stored once, on entry to the function."""
        name = f"%v{next(self._serial)}"
        self.slots.append(f"{name} = alloca {type_}" + f", align {align}" * bool(align))
        if initial is not None:
            self.slots.append(f"store {type_} {initial}, ptr {name}")
        return Val("ptr", name)

    def variable(self, initial: Val) -> Variable:
        variable = Variable(self, initial.type, self.slot(initial.type))
        variable.set(initial)
        return variable

    def label(self) -> str:
        return f"b{next(self._serial)}"

    def place(self, label: str) -> None:
        """Start a block, falling into it from the one before."""
        self.do(f"br label %{label}\n{label}:")

    def finish(self, terminator: str) -> None:
        """End the block. Whatever follows, up to the next label, is unreachable."""
        self.do(f"{terminator}\n{self.label()}:")

    def jump(self, label: str) -> None:
        self.finish(f"br label %{label}")

    def jump_if(self, condition: Val, label: str, weight: str = UNLIKELY) -> None:
        rest = self.label()
        self.do(f"br {condition}, label %{label}, label %{rest}{weight}\n{rest}:")

    def jump_unless(self, condition: Val, label: str, weight: str = UNLIKELY) -> None:
        self.jump_if(self.binary("xor", condition, TRUE), label, weight)

    @contextlib.contextmanager
    def when(self, condition: Val, weight: str = "") -> Iterator[None]:
        then, end = self.label(), self.label()
        self.do(f"br {condition}, label %{then}, label %{end}{weight}\n{then}:")
        yield
        self.place(end)

    @contextlib.contextmanager
    def forever(self, may_vectorise: bool = False) -> Iterator[str]:
        """A loop that ends by jumping to the label that this yields."""
        top, end = self.label(), self.label()
        self.place(top)
        yield end
        self.do(f"br label %{top}, !llvm.loop !{3 if may_vectorise else 0}\n{end}:")

    @contextlib.contextmanager
    def count(self, start: Val, stop: Val, may_vectorise: bool = False) -> Iterator[Val]:
        counter = self.variable(start)
        with self.forever(may_vectorise) as end:
            index = counter.get()
            self.jump_if(self.compare("sge", index, stop), end, "")
            yield index
            counter.set(self.binary("add nsw", index, 1))


class Variable(NamedTuple):
    function: Function
    type: str
    pointer: Val

    def get(self) -> Val:
        return self.function.load(self.type, self.pointer)

    def set(self, value: Val) -> None:
        self.function.store(value, self.pointer)
