"""Lists that change at run time. The items lie end to end: numbers of one kind, or tensors or lists of one shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from opscript.codegen.native import expressions
from opscript.codegen.native.expressions import Access, Expr, Unsupported, of_size, select
from opscript.codegen.native.lower import views
from opscript.codegen.native.lower.recorder import NUMBER_DTYPES, Formula
from opscript.codegen.native.lower.views import View
from opscript.codegen.native.plan import (
    Assign,
    Borrow,
    Cause,
    Check,
    Failure,
    Grow,
    Home,
    Put,
    Storage,
    Store,
    as_size,
    dense_strides,
)
from opscript.codegen.native.signature import CHANGES_A_LIST, MAX_SIZE, ArraySpec
from opscript.ir import Node, Value
from opscript.types import INT, GenericType, TensorType, Type, dtypes, sizes
from opscript.types.sizes import Size

if TYPE_CHECKING:
    from opscript.codegen.native.lower.lowering import Lowering

UNLIKE_ITEMS = "the tensors of a list differ in shape"


class Range(NamedTuple):
    start: Size
    stop: Size
    step: Size


class Items:
    def __init__(self, r: Lowering, length: Size | None = 0, is_argument: bool = False) -> None:
        """With no length, it gets its items from elsewhere."""
        self.length = r.symbol(0)  # unlike other symbols it changes, so steps that run later take a snapshot
        r.magnitudes.of_symbol[self.length] = MAX_SIZE
        self.storage = Storage(dtypes.INT64, (), (), Home.LIST)
        self.item_type: Type | None = None
        self.item_shape: tuple[Size, ...] = ()
        self.is_argument = is_argument
        self.start: Size | None = None  # for a row of another list: where it lies in that one's storage
        if length is not None:
            r.add(Assign({self.length: of_size(length)}))
            r.add(Grow(self.storage, 0))

    def hold(self, r: Lowering, type_: Type | None) -> None:
        """Fix the kind of the items, or make sure that it is this one."""
        if isinstance(type_, TensorType) and type_.dtype is not None and type_.shape is not None:
            kind: Type = TensorType(type_.dtype, tuple(s if isinstance(s, int) else None for s in type_.shape))
            dtype, shape = type_.dtype, type_.shape
        elif isinstance(type_, GenericType) and type_.name == "List" and type_.arguments[0] in NUMBER_DTYPES:
            kind, dtype, shape = type_, NUMBER_DTYPES[type_.arguments[0]], (None,)
        elif type_ in NUMBER_DTYPES:
            kind, dtype, shape = type_, NUMBER_DTYPES[type_], ()
        else:
            raise Unsupported(f"native code has no list of {type_}")
        if self.item_type is None:
            self.item_type, self.storage.dtype = kind, dtype
            self.item_shape = tuple(size if isinstance(size, int) else as_size(r.symbol(0)) for size in shape)
        elif kind != self.item_type:
            raise Unsupported("the items of a list differ in kind or shape")

    def snapshot(self, r: Lowering, value: Expr) -> Size:
        symbol = r.symbol(0)
        r.magnitudes.of_symbol[symbol] = r.magnitudes.of(value)
        r.add(Assign({symbol: value}))
        return as_size(symbol)

    def fixed(self, r: Lowering, size: Size) -> Size:
        """The value that a size of the list's has now."""
        if isinstance(size, int):
            return size
        now = self.snapshot(r, of_size(size))
        r.examples.update(dict.fromkeys(sizes.symbols(now), r.example(size)))
        return now

    @property
    def count(self) -> Expr:
        return expressions.variable(self.length, dtypes.INT64)

    @property
    def is_flat(self) -> bool:
        """Whether it has its storage to itself, and no other list lies in it."""
        return self.start is None and not isinstance(self.item_type, GenericType)

    def rows(self, first: Size, shape: tuple[Size, ...], count: Size) -> View:
        """A view of `count` items."""
        strides, first = dense_strides((count, *shape)), first + (self.start or 0)
        self.storage.strides = (1,)
        flat = lambda i: [(first + i[0]) * strides[0] + sum(a * b for a, b in zip(i[1:], strides[1:]))]  # noqa: E731
        return View(self.storage, (count, *shape), flat)

    def position(self, r: Lowering, index: Expr) -> Size:
        index = expressions.cast(index, dtypes.INT64)
        place = self.snapshot(r, select(index < 0, index + self.count, index))
        failure = Failure(Cause.ERROR, "an index is out of range", r.place, is_bad_index=True)
        r.add(Check(Expr("within", dtypes.BOOL, of_size(place), self.count), failure))
        return place

    def put(self, r: Lowering, place: Size, item: Value, tensor: object) -> None:
        if self.is_argument:
            raise Unsupported(CHANGES_A_LIST)
        if not isinstance(tensor, View):
            r.add(Put(Store(Access(self.storage, place + (self.start or 0)), r.scalar(item))))
            return
        for have, want in zip(tensor.shape, self.item_shape):
            r.check_equal(have, want, Cause.ASSUMPTION, UNLIKE_ITEMS)
        r.aliasing.copied(tensor.storage, self.storage)
        r.overwrite(views.select(self.rows(place, tensor.shape, 1), 0, 0), tensor)
        r.forget_formulas()

    def append(self, r: Lowering, item: Value, for_caller: bool = False) -> None:
        self.hold(r, item.type)
        if self.start is not None:
            raise Unsupported("it changes the length of a list within a list")
        if isinstance(contents := r.values[item], Items):
            contents.hold(r, item.type.children[0])
            if not contents.is_flat or not r.hands_over(item) or contents.is_argument != for_caller:
                raise Unsupported("it puts a list that has another name into a list")
            contents = contents.rows(0, (), self.snapshot(r, contents.count))
        place, shape = self.snapshot(r, self.count), getattr(contents, "shape", ()) if self.item_shape else ()
        take_sizes(r, self.item_shape, shape, of_size(place) == 0)
        r.add(Grow(self.storage, (place + 1) * sizes.product(shape)))
        r.add(Assign({self.length: of_size(place + 1)}))
        self.put(r, place, item, contents)

    def take(self, r: Lowering, place: Size, count: Size | None, output: Value) -> Any:
        """One item, or a copy of `count` of them."""
        if not isinstance(type_ := output.type, TensorType):
            self.hold(r, type_)
            if isinstance(type_, GenericType):
                return self._row(r, place, type_.arguments[0])
            return r.define(output, expressions.load(self.storage, place + (self.start or 0)))
        self.hold(r, type_ if count is None else TensorType(type_.dtype, type_.shape and type_.shape[1:]))
        r.bind_shape(type_, self.item_shape if count is None else (count, *self.item_shape))
        shape = r.result_of(type_).shape
        if count is not None:
            return r.copy(self.rows(place, shape[1:], shape[0]))
        copy = r.copy(views.select(self.rows(place, shape, 1), 0, 0))
        r.aliasing.copied(self.storage, copy.storage)
        return copy

    def joined(self, r: Lowering, count: Size, dim: int) -> View:
        """`cat` of all the items, of which there are `count`."""
        if self.item_type is None:
            raise Unsupported("it joins a list before anything is put in it")
        shape = tuple(self.fixed(r, size) for size in self.item_shape)
        order = [*range(1, dim + 1), 0, *range(dim + 1, len(shape) + 1)]
        moved = r.copy(views.permute(self.rows(0, shape, count), order))
        if (joined := views.reshape(moved, [*shape[:dim], count * shape[dim], *shape[dim + 1 :]])) is None:
            raise Unsupported("native code cannot join the items of this list")
        return joined

    def _row(self, r: Lowering, place: Size, item_type: Type) -> Items:
        row = Items(r, None, self.is_argument)
        row.storage, row.item_type = self.storage, item_type
        row.start = self.snapshot(r, of_size(place * self.item_shape[0]))
        r.add(Assign({row.length: of_size(self.item_shape[0])}))
        return row


def take_sizes(r: Lowering, slots: Sequence[Size], shape: Sequence[Size], is_first: Expr) -> None:
    """The first item of a list sets the sizes that its type leaves open."""
    varying = {symbol: size for slot, size in zip(slots, shape) if (symbol := sizes.as_symbol(slot))}
    if varying:
        r.examples.update({symbol: r.example(size) for symbol, size in varying.items() if symbol not in r.examples})
        r.add(Assign({s: select(is_first, of_size(size), of_size(as_size(s))) for s, size in varying.items()}))


class BorrowedItems(Items):
    """The caller's list of like tensors. They are read and written where they lie."""

    def __init__(self, r: Lowering, spec: ArraySpec) -> None:
        super().__init__(r, None, is_argument=True)
        self.storage.home, self.spec = Home.ARGUMENT, spec
        self.borrowed: list[Storage] = []

    def take(self, r: Lowering, place: Size, count: Size | None, output: Value) -> View:
        if count is not None:
            raise Unsupported("the tensors of the caller's list do not lie end to end")
        item = Storage(self.spec.dtype, self.spec.shape, self.spec.strides, Home.ARGUMENT)
        r.add(Borrow(item, self.storage, place))
        if any(user is None or user.kind != "aten::size" for user in r.users[output]):
            self.borrowed.append(item)
        return views.whole(item)

    def verify(self) -> None:
        """Nests take different storages for different memory, and two items may be one tensor."""
        if len(self.borrowed) > 1 and any(item.is_written for item in self.borrowed):
            raise Unsupported("it writes to an item of a list that it also reads elsewhere")


def _append(r: Lowering, node: Node, items: Items, _: object) -> tuple[()]:
    items.append(r, node.inputs[1])
    return ()


def _get(r: Lowering, node: Node, items: Items, _: object) -> object:
    return items.take(r, items.position(r, r.scalar(node.inputs[1])), None, node.output)


def _set(r: Lowering, node: Node, items: Items, *_: object) -> tuple[()]:
    items.hold(r, node.inputs[2].type)
    if isinstance(items.item_type, GenericType):
        raise Unsupported("it replaces a list within a list")
    items.put(r, items.position(r, r.scalar(node.inputs[1])), node.inputs[2], r.values[node.inputs[2]])
    return ()


def _pop(r: Lowering, node: Node, items: Items, index: object) -> object:
    items.hold(r, node.output.type)
    if items.is_argument or not items.is_flat or isinstance(index, Expr) or index != -1:
        raise Unsupported("native code pops only the last item of its own lists")
    place = items.position(r, of_size(-1))
    r.add(Assign({items.length: of_size(place)}))
    return items.take(r, place, None, node.output)


def _count_to_join(r: Lowering, items: Items) -> Size:
    count = items.snapshot(r, items.count)
    r.check(of_size(count) > 0, Cause.ERROR, "there are no tensors to join")
    return count


def _stack(r: Lowering, node: Node, items: Items, _: object) -> object:
    return items.take(r, 0, _count_to_join(r, items), node.output)


def _cat(r: Lowering, node: Node, items: Items, dim: int) -> View:
    joined = items.joined(r, _count_to_join(r, items), dim)
    r.bind_shape(node.output.type, joined.shape)
    return r.copy(joined.mapped(r.result_of(node.output.type).shape, tuple))


def _repeat(r: Lowering, node: Node, *_: object) -> Items:
    source = node.inputs[0].node
    if source is None or len(source.inputs) != 1 or source.inputs[0].type not in NUMBER_DTYPES:
        raise Unsupported("native code repeats only a list of one number")
    return _filled(r, source.inputs[0].type, r.argument(node.inputs[1]), lambda _: r.scalar(source.inputs[0]))


def _listed(r: Lowering, node: Node, source: Items | Range) -> Items:
    if isinstance(source, Items):
        if source.item_type not in NUMBER_DTYPES:
            raise Unsupported("native code copies only lists of numbers")
        count = source.snapshot(r, source.count)
        return _filled(r, source.item_type, count, lambda index: r.read(source.rows(0, (), count), index))
    start, stop, step = source
    distance, stride = (start - stop, -step) if sizes.bounds(step)[1] < 0 else (stop - start, step)
    return _filled(r, INT, (distance + stride - 1) // stride, lambda index: of_size(start + index[0] * step))


def _filled(r: Lowering, type_: Type | None, count: Size, formula: Formula) -> Items:
    count = sizes.maximum(count, 0)
    r.check_fits(count)
    r.check(of_size(count) < 2**40, Cause.LIMIT, "a list is too long")
    items = Items(r, count)
    items.hold(r, type_)
    r.add(Grow(items.storage, count))
    r.fill(items.rows(0, (), count), formula)
    return items


RULES: dict[str, Callable[..., Any]] = {
    "list::append": _append,
    "list::pop": _pop,
    "py::getitem.list": _get,
    "py::setitem.list": _set,
    "py::len.list": lambda r, node, items: r.define(node.output, items.count),
    "py::mul.list": _repeat,
    "py::list": _listed,
    "list::copy": _listed,
    "aten::stack": _stack,
    "aten::cat": _cat,
}
