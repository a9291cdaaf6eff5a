"""A list that is only appended to, counted and joined by `cat`, so its tensors may differ in the joined dimension.

They lie as the one tensor that they make together, with that dimension outermost.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from opscript.codegen.native.expressions import Unsupported, of_size
from opscript.codegen.native.lower import views
from opscript.codegen.native.lower.lists import UNLIKE_ITEMS, Items, take_sizes
from opscript.codegen.native.lower.views import View
from opscript.codegen.native.plan import Assign, Cause, Grow, as_size
from opscript.codegen.native.signature import MAX_SIZE
from opscript.ir import Node, Value
from opscript.types import TensorType, Type, sizes
from opscript.types.sizes import Size

if TYPE_CHECKING:
    from opscript.codegen.native.lower.lowering import Lowering


def joined_type(users: Sequence[Node | None]) -> tuple[Type, int] | None:
    """What `cat` makes of a list that has these users, and along which dimension. None if it is no list of pieces."""
    others = [user for user in users if user is None or user.full_name not in ("list::append", "py::len.list")]
    joins = [user for user in others if user and user.kind == "aten::cat"]
    if not joins or joins != others or len({user.inputs[1].constant for user in joins}) > 1:
        return None
    return joins[0].output.type, joins[0].inputs[1].constant


class Pieces(Items):
    """Its `item_shape` is that of all the pieces together."""

    def __init__(self, r: Lowering, joined: Type, dim: int) -> None:
        super().__init__(r)
        if not isinstance(joined, TensorType) or joined.dtype is None or joined.shape is None:
            raise Unsupported(f"native code has no list of {joined}")
        self.dim, self._extent = dim, r.symbol(0)
        r.magnitudes.of_symbol[self._extent] = MAX_SIZE
        self._order = [dim, *(at for at in range(len(joined.shape)) if at != dim)]
        others = [joined.shape[at] for at in self._order[1:]]
        self.item_type, self.storage.dtype = joined, joined.dtype
        self.item_shape = (as_size(self._extent), *(s if isinstance(s, int) else as_size(r.symbol(0)) for s in others))
        r.add(Assign({symbol: of_size(0) for size in self.item_shape if (symbol := sizes.as_symbol(size))}))

    def append(self, r: Lowering, item: Value, for_caller: bool = False) -> None:
        tensor = r.values[item]
        if not isinstance(tensor, View) or (tensor.dtype, len(tensor.shape)) != (self.storage.dtype, len(self._order)):
            raise Unsupported("the items of a list differ in kind or shape")
        piece = views.permute(tensor, self._order)
        (start, *slots), (count, *shape) = self.item_shape, piece.shape
        take_sizes(r, slots, shape, self.count == 0)
        for have, want in zip(shape, slots):
            r.check_equal(have, want, Cause.ASSUMPTION, UNLIKE_ITEMS)
        start = self.fixed(r, start)
        r.check_fits(start + count)
        r.examples[self._extent] = r.example(start + count * as_size(self.length))
        r.add(Grow(self.storage, (start + count) * sizes.product(shape)))
        r.add(Assign({self.length: self.count + 1, self._extent: of_size(start + count)}))
        r.aliasing.copied(tensor.storage, self.storage)
        r.overwrite(self.rows(start, tuple(shape), count), piece)
        r.forget_formulas()

    def joined(self, r: Lowering, count: Size, dim: int) -> View:
        extent, *shape = (self.fixed(r, size) for size in self.item_shape)
        back = [self._order.index(at) for at in range(len(self._order))]
        return views.permute(self.rows(0, tuple(shape), extent), back)
