"""What each rule of the grammar builds, and the checks that a grammar cannot make."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from opscript import types
from opscript.errors import did_you_mean
from opscript.schema import defaults
from opscript.schema.defaults import Literal
from opscript.schema.model import AliasInfo, Argument, Declared, FunctionSchema
from opscript.types import ClassType, GenericType, TensorType, TupleType, Type, TypeVariable, dtypes, sizes
from opscript.types.kinds import ATOMIC_TYPES
from opscript.types.sizes import Size

Token = str  # those that come from lark also know where they are

MAX_ARGUMENTS = 4096
MAX_LIST_SIZE = 65_536
MAX_SIZE_TERMS = 256

_NAMED_TYPES: dict[str, Type] = {
    **ATOMIC_TYPES,
    "Tensor": types.TENSOR,
    "ndarray": types.NDARRAY,
    "Scalar": types.SCALAR,
    "SymInt": types.INT,
    "DeviceIndex": types.INT,
    "SymFloat": types.FLOAT,
    "SymBool": types.BOOL,
    "None": types.NONE,
}
_OTHER_SPELLINGS = {"double": "float", "int64_t": "int", "long": "int", "string": "str", "tensor": "Tensor"}
_ARITIES = {"Dict": 2, "Union": None, "Callable": None}
_DTYPE_NAMES = {spelling: name for name, (spelling, _) in dtypes.SPELLINGS.items()}


class Mistake(Exception):
    """A fault at an offset in the text. The parser turns it into a SchemaError."""

    def __init__(self, message: str, where: Token | int, help: str | None = None) -> None:
        self.message, self.help = message, help
        self.offset, self.length = (_offset(where), len(where)) if isinstance(where, Token) else (where, 1)


def _offset(token: Token) -> int:
    return getattr(token, "start_pos", 0)


class Item(NamedTuple):
    """An argument, a return or a tuple's member, with the token to blame for it."""

    argument: Argument
    token: Token | int


class Parenthesised(Declared):
    """A tuple type that remembers its members, in case it turns out to be a list of returns."""

    members: Sequence[Item | Token]


class Builder:
    def schema(self, first: Token, second: Token | None, overload: Token | None, *rest: Any) -> FunctionSchema:
        if overload == "default":
            raise Mistake("'default' stands for the overload with no name", overload, "leave out '.default'")
        arguments, is_vararg = _arguments(rest[:-1])
        returns, is_varret = _until_dots(rest[-1])
        _check_distinct(returns, "return")
        name = f"{first}::{second}" if second else str(first)
        results = tuple(item.argument for item in returns)
        return FunctionSchema(name, str(overload or ""), arguments, results, is_vararg, is_varret)

    def argument(self, declared: Declared, name: Token, literal: Literal | None) -> Item:
        if literal is None:
            return Item(Argument(str(name), declared), name)
        try:
            return Item(Argument(str(name), declared, literal.text, defaults.interpret(literal, declared)), name)
        except ValueError as error:
            hint = f"write {declared.spelling}? to allow None" if literal.value is None else None
            hint = hint or did_you_mean(literal.text, ["True", "False", "None"])
            raise Mistake(f"bad default for '{name}': {error}", literal.offset, hint) from None

    def marker(self, token: Token) -> Token:
        return token

    def member(self, declared: Declared, name: Token | None) -> Item:
        return Item(Argument(str(name or ""), declared), name or 0)

    def returns(self, declared: Declared, name: Token | None) -> Sequence[Item | Token]:
        if isinstance(declared, Parenthesised) and name is None:
            return declared.members
        return [self.member(declared, name)]

    def open_returns(self, dots: Token) -> list[Token]:
        return [dots]

    def named(self, name: Token) -> Declared:
        if name in _NAMED_TYPES:
            return Declared(_NAMED_TYPES[name], str(name))
        if name in _OTHER_SPELLINGS:
            raise Mistake(f"unknown type '{name}'", name, f"write {_OTHER_SPELLINGS[name]}")
        if not name[0].islower() or name in ("list", "tuple", "dict"):
            raise Mistake(f"unknown type '{name}'", name, did_you_mean(name, [*_NAMED_TYPES, *_DTYPE_NAMES]))
        return Declared(TypeVariable(str(name)), str(name))

    def tensor(self) -> Declared:
        return Declared(types.TENSOR, "Tensor")

    def dotted(self, *parts: Token) -> Declared:
        if len(parts) == 2 and parts[0] == "numpy" and parts[1] in dtypes.SPELLINGS:
            return Declared(types.ArrayType(dtypes.named(parts[1]), ()), ".".join(parts))
        return Declared(ClassType(".".join(parts)), ".".join(parts))

    def quoted_class(self, _: Token, name: Token) -> Declared:
        type_ = ClassType(defaults.read_literal(name))
        return Declared(type_, str(type_))

    def generic(self, name: Token, *inner: Declared) -> Declared:
        if (arity := _ARITIES.get(name, 1)) not in (None, len(inner)):
            raise Mistake(f"{name} takes {arity} type{'s' * (arity != 1)}, not {len(inner)}", name)
        arguments = tuple(each.type for each in inner)
        type_ = types.join(*arguments) if name == "Union" else GenericType(str(name), arguments)
        return Declared(type_, f"{name}({', '.join(each.spelling for each in inner)})", None, _merged_alias(inner))

    def device(self, key: Token, kind: Token, index: Token | None) -> TensorType:
        if key != "device" or (kind, index and index.isdigit()) not in (("cpu", None), ("cuda", None), ("cuda", True)):
            raise Mistake("this is not a device", key, "write device=cpu, device=cuda or device=cuda:N")
        return TensorType(device="cpu" if kind == "cpu" else f"cuda:{int(index or 0)}")

    def shaped(self, name: Token, *parts: Size | Token | TensorType) -> Declared:
        dimensions = [part for part in parts if not isinstance(part, TensorType)]
        devices = [part.device for part in parts if isinstance(part, TensorType)]
        if dimensions != list(parts[: len(parts) - bool(devices)]):
            raise Mistake("a tensor has one device, which comes after its sizes", name)
        dtype = dtypes.named(_DTYPE_NAMES[name]) if name in _DTYPE_NAMES else None
        if "..." in dimensions and len(dimensions) > 1:
            raise Mistake("'...' stands for the whole shape", name, "write * for one unknown size")
        if any(isinstance(size, int) and size < 0 for size in dimensions):
            raise Mistake("a size cannot be negative", name, "write * for an unknown size")
        shape = tuple(None if isinstance(size, Token) else size for size in dimensions)
        type_ = TensorType(dtype, None if "..." in dimensions else shape, *devices)
        return Declared(type_, str(type_))

    def tuple_type(self, *members: Item | Token) -> Declared:
        items, is_open = _until_dots(members)
        _check_distinct(items, "field")
        inner, names = [item.argument.declared for item in items], tuple(item.argument.name for item in items)
        type_: Type = TupleType(tuple(each.type for each in inner), names if names and all(names) else None)
        if is_open:
            type_ = types.tuple_of(types.join(*type_.children))
        spelling = ", ".join([*(str(item.argument) for item in items), *["..."] * is_open])
        declared = Parenthesised(type_, f"({spelling})", None, _merged_alias(inner))
        declared.members = members
        return declared

    def list_type(self, item: Declared, size: Token | None) -> Declared:
        length = None if size is None else self.whole(size)
        if size is not None and length is not None and length > MAX_LIST_SIZE:
            raise Mistake(f"this list size is over the limit of {MAX_LIST_SIZE:,}", size)
        return Declared(types.list_of(item.type), f"{item.spelling}[{size or ''}]", length, item.alias_info)

    def optional_type(self, inner: Declared) -> Declared:
        return Declared(types.optional(inner.type), f"{inner.spelling}?", inner.size, inner.alias_info)

    def bare_write(self, inner: Declared, _: Token) -> Declared:
        return _with_alias(inner, "!", AliasInfo(frozenset(), frozenset(), True))

    def aliased(self, inner: Declared, before: list[str], write: Token | None, after: list[str] | None) -> Declared:
        note = "|".join(before) + (write or "") + (f" -> {'|'.join(after)}" if after else "")
        return _with_alias(inner, f"({note})", AliasInfo(frozenset(before), frozenset(after or before), bool(write)))

    def alias_set(self, *names: Token) -> list[str]:
        return sorted(map(str, names))

    def whole(self, number: Token) -> int:
        value = defaults.read_literal(number)
        if not isinstance(value, int) or value >= 2**63:
            raise Mistake(f"{number[:30]} is not a whole number of at most 64 bits", number)
        return value

    def size_symbol(self, name: Token) -> Size:
        return sizes.symbol(str(name))

    def size_function(self, name: Token, left: Size, right: Size) -> Size:
        if name not in sizes.FUNCTIONS:
            raise Mistake(f"unknown function '{name}'", name, f"sizes may use {', '.join(sizes.FUNCTIONS)}")
        if right == 0 and name in ("floordiv", "mod"):
            raise Mistake("division by zero", name)
        return sizes.FUNCTIONS[name](left, right)

    def add(self, left: Size, right: Size) -> Size:
        return left + right

    def subtract(self, left: Size, right: Size) -> Size:
        return left - right

    def multiply(self, left: Size, star: Token, right: Size) -> Size:
        if len(sizes.terms(left)) * len(sizes.terms(right)) > MAX_SIZE_TERMS:
            raise Mistake(f"this size is over the limit of {MAX_SIZE_TERMS} terms", star)
        return left * right

    def negate(self, size: Size) -> Size:
        return -size

    def plain(self, token: Token) -> Literal:
        return Literal(defaults.read_literal(token), str(token), _offset(token))

    def negative(self, token: Token) -> Literal:
        value, text, offset = self.plain(token)
        if type(value) not in (int, float, complex):
            raise Mistake(f"{text} cannot be negated", token)
        return Literal(-value, f"-{text}", offset)

    def list_literal(self, *items: Literal) -> Literal:
        text = ", ".join(item.text for item in items)
        return Literal([item.value for item in items], f"[{text}]", items[0].offset if items else 0)

    def tuple_literal(self, *items: Literal) -> Literal:
        values, text, offset = self.list_literal(*items)
        return Literal(tuple(values), f"({text[1:-1]})", offset)


def _until_dots(items: Sequence[Item | Token]) -> tuple[list[Item], bool]:
    for item in items[:-1]:
        if isinstance(item, Token) and item == "...":
            raise Mistake("nothing may follow '...'", item)
    kept = [item for item in items if isinstance(item, Item)]
    if len(kept) > MAX_ARGUMENTS:
        raise Mistake(f"this list is over the limit of {MAX_ARGUMENTS:,} items", kept[MAX_ARGUMENTS].token)
    return kept, bool(items) and items[-1] == "..."


def _arguments(items: Sequence[Item | Token]) -> tuple[tuple[Argument, ...], bool]:
    is_vararg = _until_dots(items)[1]
    arguments: list[Argument] = []
    starred = False
    for item in items:
        if isinstance(item, Token):
            if item == "*" and starred:
                raise Mistake("only one '*' is allowed", item, "every argument after the first '*' is keyword-only")
            starred = starred or item == "*"
            continue
        new = item.argument
        if not starred and not new.has_default and arguments and arguments[-1].has_default:
            message = f"'{new.name}' has no default, but follows an argument that has one"
            raise Mistake(message, item.token, "give it a default, or put '*' before it")
        if new.has_default and is_vararg:
            raise Mistake("a schema with '...' cannot have defaults", item.token)
        arguments.append(Argument(new.name, new.declared, new.default_text, new.default_value, starred))
    return tuple(arguments), is_vararg


def _check_distinct(items: Sequence[Item], role: str) -> None:
    seen = set()
    for argument, token in items:
        if argument.name and argument.name in seen:
            raise Mistake(f"the name '{argument.name}' is used twice", token, f"each {role} needs its own name")
        seen.add(argument.name)


def _merged_alias(parts: Sequence[Declared], *more: AliasInfo) -> AliasInfo | None:
    notes = [*(part.alias_info for part in parts if part.alias_info), *more]
    if not notes:
        return None
    before, after, writes = zip(*notes)
    return AliasInfo(frozenset().union(*before), frozenset().union(*after), any(writes))


def _with_alias(inner: Declared, note: str, info: AliasInfo) -> Declared:
    return Declared(inner.type, inner.spelling + note, inner.size, _merged_alias([inner], info))
