"""Named tuples: their fields, their construction and the methods that Python gives them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from opscript.ir import Value
from opscript.jit.frontend import classes, python_objects, sequences, type_annotations
from opscript.jit.frontend.definitions import signature_of
from opscript.jit.frontend.items import Arguments, Intrinsic, Item, Partial, Spread
from opscript.types import TupleType, Type
from opscript.types.values import python_name

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder


def is_named_tuple(cls: object) -> bool:
    return isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")


def attribute(b: FunctionBuilder, owner: Value, name: str) -> Item | None:
    type_ = owner.type
    assert isinstance(type_, TupleType)
    if type_.fields is None:
        return None
    if name in (spellings := list(map(python_name, type_.fields))):
        return sequences.tuple_item(b, owner, spellings.index(name))
    if name == "_fields":
        return b.constant(type_.fields)
    if name in _METHODS:
        return Partial(_METHODS[name], (owner,))
    if type_.cls is not None and not hasattr(tuple, name) and hasattr(type_.cls, name):
        return classes.member(b, type_.cls, name, owner)
    return None


def _make(b: FunctionBuilder, cls: type | None, fields: tuple[str, ...], items: list[Item]) -> Value:
    """A field with an annotation has that type, and any other the type of its value."""
    declared: dict[str, Type] = type_annotations.field_types(b.session, cls) if cls else {}
    values = [
        b.coerce(item, declared[name], f"the field '{name}'") if name in declared else b.value(item)
        for name, item in zip(fields, items)
    ]
    types = tuple(declared.get(name, value.type) for name, value in zip(fields, values))
    return b.make_tuple(values, TupleType(types, fields, cls))


def construct(b: FunctionBuilder, cls: Any, arguments: Arguments) -> Value:
    if cls.__new__ is _generated_base(cls).__new__:
        return _from_fields(b, cls, arguments)
    own = Arguments([python_objects.PythonObject(cls), *arguments.positional], arguments.keywords)
    return b.value(b.call(python_objects.function_of(b, cls.__new__), own))


def _generated_base(cls: type) -> type:
    return next(base for base in cls.__mro__ if "_fields" in vars(base))


def generated_new(b: FunctionBuilder, arguments: Arguments) -> Value:
    """`super().__new__(cls, ...)`, in a subclass that has a `__new__` of its own."""
    cls, *positional = arguments.positional
    if not isinstance(cls, python_objects.PythonObject):
        raise b.error("__new__ takes the class first")
    return _from_fields(b, cls.object, Arguments(positional, arguments.keywords))


def _from_fields(b: FunctionBuilder, cls: Any, arguments: Arguments) -> Value:
    positional = arguments.positional
    if any(isinstance(item, Spread) for item in positional):
        free = [name for name in cls._fields if name not in arguments.keywords]
        counts = range(len({*free} - {*cls._field_defaults}), len(free) + 1)
        again = lambda items: _from_fields(b, cls, Arguments(items, arguments.keywords))  # noqa: E731
        return b.value(sequences.call_with_each_count(b, positional, counts, again))
    try:
        given = signature_of(_generated_base(cls)).bind(*positional, **arguments.keywords).arguments
    except TypeError as error:
        raise b.error(f"{cls.__name__} cannot take these arguments: {error}") from None
    return _make(
        b, cls, cls._fields, [given.get(n) or python_objects.lift(b, cls._field_defaults[n]) for n in cls._fields]
    )


def _replace(b: FunctionBuilder, arguments: Arguments) -> Value:
    owner = b.value(arguments.positional[0])
    assert isinstance(owner.type, TupleType) and owner.type.fields is not None
    fields = owner.type.fields
    if unknown := [name for name in arguments.keywords if name not in fields] + arguments.positional[1:]:
        raise b.error(f"_replace takes only the fields {', '.join(fields)} by name, not '{unknown[0]}'")
    items = [arguments.keywords.get(name, item) for name, item in zip(fields, sequences.unpack_tuple(b, owner))]
    return _make(b, owner.type.cls, fields, items)


def _asdict(b: FunctionBuilder, arguments: Arguments) -> Value:
    owner = b.value(arguments.positional[0])
    assert isinstance(owner.type, TupleType) and owner.type.fields is not None
    return b.make_dict(list(map(b.constant, owner.type.fields)), sequences.unpack_tuple(b, owner))


def make_from_iterable(b: FunctionBuilder, arguments: Arguments) -> Item:
    cls, items = arguments.positional
    known = sequences.known_items(b, items)
    return b.call(cls, Arguments([Spread(sequences.iterable(b, items)[0])] if known is None else known))


_METHODS = {"_replace": Intrinsic(_replace), "_asdict": Intrinsic(_asdict)}
