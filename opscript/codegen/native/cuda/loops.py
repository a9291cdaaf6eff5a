"""A loop of small steps as one kernel, in which each team runs all the passes for its own row.

The loop's scalar code must not depend on tensors. The host then *rehearses* it alone, which gives the variables their
last values and makes room in lists. If a check would fail on the way, it runs the loop a launch at a time instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from attrs import define, evolve, field

from opscript.codegen.native import expressions, llvm
from opscript.codegen.native.cuda import grouping, products
from opscript.codegen.native.cuda.kernels import Kernel, arrange
from opscript.codegen.native.cuda.nests import Merge, count_of
from opscript.codegen.native.cuda.splitting import in_order
from opscript.codegen.native.cuda.target import Context
from opscript.codegen.native.emit.body import Body
from opscript.codegen.native.emit.frame import Frame
from opscript.codegen.native.expressions import Access
from opscript.codegen.native.passes.fusion import merge_neighbours
from opscript.codegen.native.plan import (
    Assign,
    Branch,
    Check,
    Compute,
    Failure,
    Grow,
    Home,
    Jump,
    Let,
    Loop,
    Map,
    Move,
    Nest,
    Scatter,
    Scope,
    Step,
    Storage,
    Store,
    all_steps,
    as_size,
    index_symbol,
)
from opscript.codegen.native.plan.steps import scalar_roots
from opscript.types import sizes
from opscript.types.sizes import Size, Symbol

_MAX_NESTS = 48


@define(eq=False)
class Rehearsal(Compute):
    """Rehearses a loop, sets `has_run` to whether that went well, and if so launches the loop's kernel."""

    loop: Scope = field(kw_only=True)
    has_run: Symbol = field(kw_only=True)


class Skeleton:
    """Runs steps that have no need of a host or of a device's memory: it stands in for both."""

    def __init__(
        self,
        frame: Frame,
        compute: Callable[[Compute], None] = lambda _: None,
        reserve: Callable[[Storage, llvm.Val, bool], None] = lambda *_: None,
        fail: Callable[[Sequence[Failure]], None] = lambda _: None,
        poll: Callable[[], None] = lambda: None,
    ) -> None:
        self.frame, self.compute, self.fail, self.poll = frame, compute, fail, poll
        self.reserve = lambda storage, size, keep: reserve(storage, size, keep)

    def cycles(self, step: Compute) -> Size:
        return 0

    def run(self, steps: Sequence[Step]) -> None:
        Body(self.frame, self, self).run(steps)  # type: ignore[arg-type]


def variables_of(loop: Scope) -> dict[Symbol, str]:
    """Those that the loop sets, with their types."""
    values: dict[Symbol, expressions.Expr] = {}
    for step in all_steps(loop.steps):
        values |= (
            step.values if isinstance(step, Assign) else {step.symbol: step.value} if isinstance(step, Let) else {}
        )
    counters = {step.counter.index: "i64" for step in all_steps([loop]) if isinstance(step, Scope) and step.counter}
    return counters | {symbol: llvm.register_type(value.dtype) for symbol, value in values.items()}


def _is_self_contained(loop: Scope, on_host: set[Storage]) -> bool:
    steps, changing = list(all_steps([loop])), variables_of(loop).keys()
    labels = {label for step in steps if isinstance(step, Scope) for label in (step.end, step.again)}

    def is_fixed(storage: Storage) -> bool:
        return storage.home in (Home.TEMPORARY, Home.MERGED) and sizes.symbols(storage.count).isdisjoint(changing)

    def fits(step: Step) -> bool:
        match step:
            case Compute(nests, fresh):
                is_plain = not any(nest.checks or on_host & nest.writes() or isinstance(nest, Merge) for nest in nests)
                return is_plain and all(map(is_fixed, fresh))
            case Move(target, source):
                return is_fixed(target) and target.shape == source.shape
            case Jump(label):
                return label in labels
            case Grow(storage):
                return storage not in on_host
        # The device's libm is not the host's, and the two must take the same branches.
        is_scalar = not any(each.op in ("load", "libm", "rare") for each in expressions.walk(scalar_roots(step)))
        return is_scalar and isinstance(step, Let | Assign | Check | Branch | Scope)

    return all(map(fits, steps))


def _copy(move: Move) -> Nest:
    target, source = move
    dims = [dim for dim, size in enumerate(target.shape) if size != 1]
    loops = [Loop(index_symbol("i", at), target.shape[dim]) for at, dim in enumerate(dims)]
    address = sum(as_size(loop.index) * target.strides[dim] for loop, dim in zip(loops, dims))
    places = [address * target.parts + part for part in range(target.parts)]
    return Map(loops, [Store(Access(target, place), expressions.load_part(source, place)) for place in places])


def _for_the_device(steps: Sequence[Step]) -> list[Step]:
    """New steps, with copies in place of moves, and without what only the host does."""
    found: list[Step] = []
    for step in steps:
        if isinstance(step, Compute | Move):
            if not found or not isinstance(found[-1], Compute):
                found.append(Compute())
            assert isinstance(compute := found[-1], Compute)
            nests = [_copy(step)] if isinstance(step, Move) else step.nests
            compute.nests += [in_order(nest) if isinstance(nest, Scatter) else nest for nest in nests]
        elif isinstance(step, Branch):
            found.append(Branch(step.condition, _for_the_device(step.then), _for_the_device(step.otherwise)))
        elif isinstance(step, Scope):
            found.append(evolve(step, steps=_for_the_device(step.steps)))
        elif not isinstance(step, Check | Grow):
            found.append(step)
    return found


def without_tensors(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        if isinstance(step, Branch):
            yield Branch(step.condition, list(without_tensors(step.then)), list(without_tensors(step.otherwise)))
        elif isinstance(step, Scope):
            yield evolve(step, steps=list(without_tensors(step.steps)))
        elif not isinstance(step, Compute | Move):
            yield step


def _time_on_the_host(nests: Sequence[Nest], context: Context) -> float:
    """Of one pass, with a launch for each nest and cuBLAS for each large product."""
    multiplying = sum(products.factors_of(nest) is not None for nest in nests)
    return (
        grouping.time_apart(nests, context) + multiplying * context.tuning.launches_per_product * context.tuning.launch
    )


def loop_kernel(loop: Scope, on_host: set[Storage], context: Context) -> Kernel | None:
    """None if the loop cannot run as one kernel, or is quicker as it is."""
    original = [step for step in all_steps(loop.steps) if isinstance(step, Compute)]
    count = sum(len(step.nests) for step in original)
    if not 0 < count <= _MAX_NESTS or not _is_self_contained(loop, on_host):
        return None
    steps = _for_the_device([loop])
    computes = [step for step in all_steps(steps) if isinstance(step, Compute)]
    for compute in computes:
        merge_neighbours(compute)
    nests, changing = [nest for compute in computes for nest in compute.nests], variables_of(loop).keys()
    axes = [axis for axis in grouping.common_axes(nests, True) if sizes.symbols(axis[0].extent).isdisjoint(changing)]
    rows, by_rows = grouping.by_rows(nests, axes)
    apart = _time_on_the_host([nest for step in original for nest in step.nests], context)
    if grouping.time_by_rows(rows, by_rows, context) > apart or count_of(rows) == 0:
        return None
    remaining = iter(by_rows)
    for compute in computes:
        compute.nests = [next(remaining) for _ in compute.nests]
    local = {storage for step in original for storage in step.fresh}
    carried = {step.target for step in all_steps(loop.steps) if isinstance(step, Move)}
    return arrange(rows, steps, local, carried, context)
