"""The declared inputs of a function that is compiled ahead of its calls: their specs, and typical values."""

from __future__ import annotations

import ast
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from opscript import types
from opscript.codegen.native.plan import dense_strides
from opscript.codegen.native.signature import ArraySpec, FixedSpec, Leaf, ListSpec, NumberSpec, SequenceSpec, Spec
from opscript.errors import Error
from opscript.ir import Graph
from opscript.jit.passes.infer_shapes import read_input_types
from opscript.schema import parse_type
from opscript.types import GenericType, TensorType, TupleType, Type, dtypes, sizes
from opscript.types.sizes import Size, Symbol

# A type, None for the one that the function declares, or "=VALUE" for a value that is built in.
InputType: TypeAlias = str | Type | None
Example: TypeAlias = dict[Symbol | int, int]  # each symbolic size, and each int by its position among the leaves
_TYPICAL_SIZE, _TYPICAL_BATCH, _TYPICAL_INT = 128, 4, 2
_NUMBERS: dict[Type, type] = {types.BOOL: bool, types.INT: int, types.FLOAT: float}


def declared_specs(graph: Graph, signature: inspect.Signature, given: Sequence[InputType]) -> list[Spec]:
    if len(given) > len(graph.inputs):
        raise Error(f"there are {len(given)} input types, but {graph.name} takes {len(graph.inputs)}")
    given = [*given, *[None] * (len(graph.inputs) - len(given))]
    fixed = {at: _literal(text[1:]) for at, text in enumerate(given) if isinstance(text, str) and text.startswith("=")}
    wanted = read_input_types(graph, [None if at in fixed else each for at, each in enumerate(given)])
    reader, specs = SpecReader(), list[Spec]()
    for position, (parameter, type_) in enumerate(zip(signature.parameters.values(), wanted)):
        if position in fixed:
            specs.append(FixedSpec(_checked(fixed[position], type_, parameter.name)))
        elif (spec := reader.spec(type_)) is not None:
            specs.append(spec)
        elif given[position] is None and parameter.default is not parameter.empty:
            specs.append(FixedSpec(parameter.default))
        else:
            hint = (
                "give its dtype and sizes, as in 'Float(n, 3)'"
                if types.contains_tensor(type_)
                else "give it a value, as in '=3'"
            )
            raise Error(f"the input '{parameter.name}' of {graph.name} cannot be compiled ahead as {type_}", help=hint)
    return specs


def type_given(given: str | Type) -> Type:
    if not isinstance(given, str):
        return given
    return types.type_of(_literal(given[1:])) if given.startswith("=") else parse_type(given)


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        raise Error(f"'={text}' is no literal of Python's", help="put quotes round a string") from None


def _checked(value: object, type_: Type, name: str) -> object:
    value = float(value) if type_ is types.FLOAT and isinstance(value, int) else value
    if not types.is_assignable(types.type_of(value), type_):
        raise Error(f"input '{name}' is declared as {type_}, so it cannot be {value!r}")
    return value


class SpecReader:
    """A size that is a symbol is at least 1, which spares the code the cases of empty tensors."""

    def __init__(self) -> None:
        self._symbols: dict[Symbol, Size] = {}
        self._serial = itertools.count()

    def spec(self, type_: Type) -> Spec | None:
        match type_:
            case TensorType(dtype, shape) if dtype is not None and shape is not None and dtypes.is_machine_real(dtype):
                known = tuple(map(self._size, shape))
                return ArraySpec(dtype, known, dense_strides(known))
            case GenericType("List", (item,)) if item in _NUMBERS:
                return ListSpec(_NUMBERS[item])
            case TupleType(items) if items:
                specs = [spec for spec in map(self.spec, items) if spec and not isinstance(spec, FixedSpec)]
                return SequenceSpec(types.tuple_class(type_), tuple(specs)) if len(specs) == len(items) else None
        return NumberSpec(_NUMBERS[type_]) if type_ in _NUMBERS else FixedSpec(None) if type_ is types.NONE else None

    def _size(self, size: Size | None) -> Size:
        if symbol := sizes.as_symbol(size):
            return self._symbols.setdefault(symbol, sizes.symbol(symbol.name, max(symbol.low, 1)))
        if size is not None and sizes.symbols(size) <= self._symbols.keys():
            return sizes.substitute(size, self._symbols)
        return sizes.symbol(f"size{next(self._serial)}", 1)


def typical_example(leaves: Sequence[Leaf], typical_sizes: Mapping[str, int]) -> Example:
    found: Example = {at: _TYPICAL_INT for at, leaf in enumerate(leaves) if leaf == NumberSpec(int)}
    for shape in (leaf.shape for leaf in leaves if isinstance(leaf, ArraySpec)):
        for dim, size in enumerate(shape):
            if symbol := sizes.as_symbol(size):
                guess = _TYPICAL_BATCH if dim == 0 and len(shape) > 2 else _TYPICAL_SIZE
                found.setdefault(symbol, max(typical_sizes.get(symbol.name, guess), int(symbol.low)))
    return found


def zeros_for(specs: Sequence[Spec], example: Example) -> list[object]:
    numbers = (example.get(at, 1) for at in itertools.count())
    return [_zeros(spec, example, numbers) for spec in specs]


def _zeros(spec: Spec, example: Example, numbers: Iterator[int]) -> object:
    """`numbers` has an item for each leaf."""
    match spec:
        case FixedSpec(value):
            return value
        case SequenceSpec(cls, items):
            return tuple.__new__(cls, [_zeros(item, example, numbers) for item in items])
    number = next(numbers)
    if isinstance(spec, ArraySpec):
        values = {key: value for key, value in example.items() if isinstance(key, Symbol)}
        return np.zeros([sizes.evaluate(size, values) for size in spec.shape], spec.dtype)
    assert isinstance(spec, NumberSpec | ListSpec)
    return spec.cls(number) if isinstance(spec, NumberSpec) else [spec.cls(number)]
