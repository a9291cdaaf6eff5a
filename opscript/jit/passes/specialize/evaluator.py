"""The walk over a graph, which hands each node to the part that knows it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from attrs import Factory, define

from opscript import types
from opscript.errors import VerifyError
from opscript.ir import Block, Exit, Kind, Node, Value
from opscript.ir.kinds import DIRECT_CALLS, GRAD_MODE, merged_mode
from opscript.jit.passes.specialize import ndarrays, structure
from opscript.jit.passes.specialize.branches import Branches
from opscript.jit.passes.specialize.builtins import Builtins, is_pythons
from opscript.jit.passes.specialize.calls import Calls
from opscript.jit.passes.specialize.checks import REFUSALS, Checks
from opscript.jit.passes.specialize.contents import Contents
from opscript.jit.passes.specialize.iteration import Iteration
from opscript.jit.passes.specialize.jumps import Jumps, Outcome
from opscript.jit.passes.specialize.lists import Lists
from opscript.jit.passes.specialize.loops import Loops
from opscript.jit.passes.specialize.merging import Merger
from opscript.jit.passes.specialize.mode import Mode
from opscript.jit.passes.specialize.numbers import Numbers
from opscript.jit.passes.specialize.operators import Operators
from opscript.jit.passes.specialize.residual import Residual
from opscript.jit.passes.specialize.values import Known, StagedList, known_type, unpacked
from opscript.jit.passes.specialize.variants import Variants
from opscript.ops.core.operator import Operator
from opscript.ops.core.registry import find_operator
from opscript.ops.core.staged import Bailout, Int, Stage, Staged, StagedTensor, Step, Undecided
from opscript.types import Type
from opscript.types.containers import leaves


@define
class Policy:
    """What one run may do."""

    mode: Mode
    keep: Callable[[Operator], bool] = lambda _: False  # the composites that stay whole
    for_gradients: bool = False  # as in native code, declared layouts stay, and a loop's first pass may settle types
    speculates: bool = False  # guards may settle branches
    freezes_contents: bool = False  # tensors whose items are known become constants
    fused_iterators: set[Value] = Factory(set)
    rolled: set[Node] = Factory(set)  # loops that must not be unrolled
    unfollowed: set[Node] = Factory(set)  # loops whose lists must travel whole


class Evaluator:
    def __init__(self, residual: Residual, policy: Policy) -> None:
        self.residual = residual
        self.contents = Contents(residual)
        checks = Checks(residual)
        numbers = Numbers(residual, checks)
        self.operators = Operators(residual, self.contents, policy.keep, policy.freezes_contents, policy.for_gradients)
        self.builtins = Builtins(residual, numbers, Lists(residual), self.operators)
        self.iteration = Iteration(self.builtins, policy.fused_iterators)
        self.jumps = Jumps(residual, Merger(residual), checks)
        branches = Branches(self.jumps, self.walk, policy.speculates)
        loops = Loops(branches, self.iteration, self.walk, policy.rolled, policy.unfollowed, policy.for_gradients)
        calls = Calls(self.jumps, self.walk, self._copy)
        self.stage: Stage = _Stage(self.builtins, checks, branches, loops, calls)
        self.variants = Variants(branches, numbers, self._step)
        self._control: dict[str, Callable[..., Outcome]] = {
            Kind.IF: branches.if_,
            Kind.TRY: branches.try_,
            Kind.FINALLY: branches.try_,
            Kind.LOOP: loops.while_,
            Kind.FOR: loops.for_,
            **dict.fromkeys(DIRECT_CALLS, calls.call),
        }
        self._known: dict[Value, Known] = {}  # one table does for all functions, since recursion is never inlined

    def walk(self, block: Block, arguments: Sequence[Known] = ()) -> Outcome:
        residual, known = self.residual, self._known
        known.update(zip(block.parameters, arguments))
        grad_mode = residual.grad_mode
        for node in block.body:
            residual.span = node.span or residual.span
            if not self.jumps.calls:
                residual.origin = node
            evaluate = self._control.get(node.kind, self.variants.step)
            residual.grad_mode = merged_mode(grad_mode, node.attributes.get(GRAD_MODE))
            outcome = evaluate(node, *[known[value] for value in node.inputs])
            residual.grad_mode = grad_mode
            if outcome.exit is not Exit.YIELD:
                return outcome
            for value, result in zip(node.outputs, outcome.values):
                known[value] = result
                if isinstance(result, Staged) and result.value is not None and not result.value.name:
                    result.value.name = value.name
        residual.span = block.exit_span or residual.span
        results = [known[value] for value in block.results]
        if block.exit is Exit.RETURN and not self.jumps.calls:  # each `return` has its own types
            return self.variants.split(results, lambda *values: self._return(block, values))
        return Outcome(block.exit, results)

    def _return(self, block: Block, values: Sequence[Known]) -> Outcome:
        if self.residual.mode is Mode.NATIVE:
            for value, result in zip(values, block.results):
                self._hand_over_lists(value, result.node)
            values = [ndarrays.boxed(self.residual, value, result.type) for value, result in zip(values, block.results)]
        return Outcome(Exit.RETURN, values)

    def _hand_over_lists(self, value: Known, maker: Node | None) -> None:
        """If native code cannot return a list, the blame goes to the node that gave it, and not to the last one."""
        residual, origin = self.residual, self.residual.origin
        for each in leaves(value):
            if isinstance(each, StagedList) and isinstance(each.items, list) and each.value is None:
                self._hand_over_lists(tuple(each.items), maker)
                residual.origin = maker
                made = residual.realize(each).node
                if each.is_argument and made:
                    residual.reasons[made] = "it gives a list that the caller has"
        residual.origin = origin

    def _step(self, node: Node, *arguments: Known) -> Outcome:
        """A node that is not control flow."""
        try:
            rule = structure.RULES.get(node.kind)
            found = rule(self.residual, node, *arguments) if rule else self._operator(node, arguments)
        except Undecided:
            found = None
        except REFUSALS as error:
            if self.residual.mode is Mode.NATIVE:
                return Outcome(Exit.RAISE, [Bailout(error)])  # Python says what is wrong, with the real sizes
            if self.jumps.is_certain:
                shown = " and ".join(str(known_type(each)) for each in arguments if isinstance(each, StagedTensor))
                message = f"{node.kind} cannot work on {shown or 'these arguments'}: {error}"
                raise VerifyError(message, self.residual.span) from None
            found = None
        return Outcome(Exit.YIELD, self.residual.lift_outputs(self._copy(node, arguments)) if found is None else found)

    def _operator(self, node: Node, arguments: Sequence[Known]) -> list[Known] | None:
        try:
            operator = find_operator(node.kind, node.overload)
        except AttributeError:  # a missing operator fails when it is reached
            return None
        if rows := self.iteration.fused(node, arguments):
            return [rows]
        declared = [value.type for value in node.outputs]
        has_rule = operator.decomposition or operator.shape_rule
        if has_rule and self.residual.mode.infers and not is_pythons(operator):
            result = self.operators.stage(operator, arguments, declared)
        else:
            result = self.builtins.apply(operator, arguments, declared)
        return list(map(self.residual.adopt, unpacked(result, len(declared)), declared))

    def _copy(self, node: Node, arguments: Sequence[Known]) -> Node:
        """The node as it is, with nothing learnt."""
        inputs = [self.residual.materialize(argument, value.type) for argument, value in zip(arguments, node.inputs)]
        if node.kind not in structure.RULES:
            self.contents.forget()
        copy = self.residual.emit(node.kind, inputs, [value.type for value in node.outputs], node.overload)
        copy.attributes = node.attributes | copy.attributes
        return copy


class _Stage:
    """The parts as decompositions and shape rules see them."""

    def __init__(self, builtins: Builtins, checks: Checks, branches: Branches, loops: Loops, calls: Calls) -> None:
        self.inline = calls.inline
        self._builtins, self._residual = builtins, builtins.residual
        self.scalar: Callable[..., Any] = builtins.numbers.scalar
        self.decide, self.check = builtins.residual.guards.decide, checks.check
        self.choose, self.repeat = branches.choose, loops.repeat

    def call(self, operator: Operator, arguments: Sequence[Known]) -> Known:
        if is_pythons(operator):
            return self._builtins.call(operator.full_name, *arguments)
        return self._builtins.operators.call(operator, arguments)

    def is_input(self, value: Value) -> bool:
        return value in self._residual.graph.inputs

    def contents_of(self, tensor: StagedTensor) -> list[Known] | None:
        contents = self._builtins.operators.contents.of(tensor)
        return None if contents is None else contents.ravel().tolist()

    def scan(self, count: Int, step: Step, state: Sequence[Known]) -> tuple[Known, Sequence[Known]]:
        rows = self.empty_list(types.TENSOR)

        def step_and_keep(index: Int, *state: Known) -> Sequence[Known]:
            row, following = step(index, state)
            self._builtins.call("list::append", rows, row)
            return following

        return rows, self.repeat(count, step_and_keep, state, None)

    def empty_list(self, item_type: Type) -> Staged:
        return self._residual.new_list(types.list_of(item_type), [])
