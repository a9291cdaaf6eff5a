"""A call whose tensors need gradients, as one node in torch's autograd."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opscript.cuda.arrays import tensors_in
from opscript.errors import GradientError
from opscript.interop.torch import tensors
from opscript.interop.torch.live import TorchObject, torch
from opscript.jit.runtime.footprint import Footprint
from opscript.jit.runtime.gradients.derivative import Derivative, as_results
from opscript.jit.runtime.gradients.plans import Plan
from opscript.jit.runtime.gradients.recording import GraphTape
from opscript.ops.derivatives.tape import allocation_of
from opscript.types import TENSOR
from opscript.types.containers import CONTAINER_CLASSES, LEAF, arrays_in, flatten

if TYPE_CHECKING:
    from opscript.jit.runtime.conversion import Marshaller
    from opscript.jit.runtime.foreign import ForeignCalls

_MAX_NODES = 256
_NUMBERS = (int, float, complex)


class Autograd:
    """Records the calls of one function."""

    def __init__(self, foreign: ForeignCalls, derivative: Derivative) -> None:
        self.foreign, self.derivative, self.summary = foreign, derivative, ""
        self.captured: list[Any] = [
            array
            for _, array in foreign.captured
            if any(array is each for each in tensors_in(foreign.footprint.constants))
        ]
        self.owners = list(map(tensors.owner_of, self.captured))
        self._nodes: dict[Hashable, _Node] = {}

    def repeat(self, arguments: Sequence[object]) -> object:
        """A call like an earlier one, whose arguments need no checking. NotImplemented for any other."""
        if not torch.is_grad_enabled():
            return NotImplemented
        inputs, key = self._take_apart(arguments)
        try:
            node = self._nodes.get(key) or self._nodes.get((key, _numbers_in(inputs)))
        except TypeError:  # an argument that cannot be hashed
            return NotImplemented
        return NotImplemented if node is None or torch._C._are_functorch_transforms_active() else node(inputs)

    def _take_apart(self, arguments: Sequence[object]) -> tuple[list[object], Hashable]:
        outline, inputs, tensor = LEAF, [*arguments], torch.Tensor
        for argument in arguments:
            if isinstance(argument, CONTAINER_CLASSES):
                outline, inputs = flatten(arguments)
                break
        inputs += self.owners
        kinds = [
            (each.dtype, each.shape, each.requires_grad, each.is_cpu)
            if isinstance(each, tensor)
            else type(each)
            if type(each) in _NUMBERS
            else each
            for each in inputs
        ]
        return inputs, (outline, *kinds)

    def record(self, marshaller: Marshaller, arguments: Sequence[object]) -> object:
        if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
            name = self.derivative.name
            raise GradientError(
                f"{name} has no derivative in forward mode, or under torch.func", help="use opscript.func"
            )
        inputs, key = self._take_apart(arguments)
        if elsewhere := [
            each for each in inputs if isinstance(each, torch.Tensor) and each.requires_grad and not each.is_cpu
        ]:
            raise TypeError(
                f"{self.derivative.name}: a tensor on '{elsewhere[0].device}' needs a gradient, which a script"
                " has only on the CPU"
            )
        outline, leaves = flatten(tuple(marshaller.converted(arguments)))
        has_arrays = any(isinstance(each, np.ndarray) for each in inputs)
        if not (self.derivative.uses_tape or self.foreign.footprint.changed_inputs or has_arrays):
            active = [at for at, each in enumerate(inputs) if isinstance(each, torch.Tensor) and each.requires_grad]
            specs = [_stand_in(leaf) for leaf in leaves]
            choose = functools.partial(self.derivative.plans.choose, outline, specs, active, captured=self.captured)
            if plan := choose(None, False):
                if len(self._nodes) >= _MAX_NODES:
                    self._nodes.clear()
                node = self._nodes[key if plan.numbers_vary else (key, _numbers_in(inputs))] = _Node(choose, plan)
                self.summary = "gradients: one compiled forward function and one backward"
                return node(inputs)
        self.summary = f"gradients: recorded on a tape, since they depend on {self._obstacle}"
        return self._on_tape(marshaller, arguments)

    @property
    def _obstacle(self) -> str:
        return self.derivative.plans.obstacle or "a container that the call changes, or an array among its tensors"

    def _on_tape(self, marshaller: Marshaller, arguments: Sequence[object]) -> object:
        """The tensors that the call makes are the very objects that the node returns, wherever it has put them."""
        foreign, obstacle, graph = self.foreign, self._obstacle, self.derivative.graph_for_tape
        given = [*marshaller.inner.values(), *(array for _, array in foreign.captured)]
        owners = {
            id(array): (array, tensors.owner_of(array))
            for array in tensors_in([each for each in given if not isinstance(each, CONTAINER_CLASSES)])
        }
        known: list[tuple[Any, TorchObject]] = [
            (array, tensor) for array, tensor in owners.values() if tensor is not None
        ]
        tape = GraphTape(array for array, tensor in known if tensor.requires_grad)
        outputs: list[Any] = []
        returned: list[object] = []

        def run(*plain: object) -> object:
            result = tape.run(graph, plain)
            reached = [each for each in foreign.parameters.reachable(result, *plain) if isinstance(each, np.ndarray)]
            tape.protect([*reached, *arrays_in(given)])
            unchanged = owners.keys() - tape.overwritten.keys()
            outputs.extend(array for array in reached if tape.is_active(array) and id(array) not in unchanged)
            marshaller.wrap = _wrapper_for(outputs, reached)
            return result

        def forward(context: TorchObject) -> tuple[object, ...]:
            returned.append(
                foreign.call(lambda: marshaller.convert_and_run(run, arguments), marshaller.framework, marshaller.given)
            )
            context.mark_dirty(*(owners[id(array)][1] for array in outputs if id(array) in owners))
            return tuple(map(marshaller.leave, outputs))

        def backward(cotangents: Sequence[TorchObject]) -> list[object]:
            if torch.is_grad_enabled():
                message = f"{graph.name} has no second derivative in torch: it depends on {obstacle}"
                raise GradientError(message, help="use opscript.func")
            arrays: list[Any] = [each if each is None else tensors.share(each) for each in cotangents]
            with np.errstate(all="ignore"):
                found, wrap = tape.gradients(outputs, arrays, [array for array, _ in known]), tensors.Wrapper()
            return [each if each is None else wrap(each) for each in found]

        _apply_on_tape(forward, backward, *(tensor for _, tensor in known))
        return returned[0]


def _wrapper_for(outputs: Sequence[Any], reached: Sequence[Any]) -> Callable[[Any], object]:
    """As `_own` does, it hides that an output is a view where no other array shows its memory."""
    wrap, shown = tensors.Wrapper(), collections.Counter(id(allocation_of(array)) for array in reached)
    alone = (array for array in outputs if shown[id(allocation_of(array))] == 1 and tensors.owner_of(array) is None)
    own = {id(array): wrap(array).detach() for array in alone}
    return lambda array: own[id(array)] if id(array) in own else wrap(array)


def _numbers_in(inputs: Sequence[object]) -> tuple[object, ...]:
    return tuple([each for each in inputs if type(each) in _NUMBERS])


def _stand_in(leaf: object) -> object:
    """A node outlives the call that it was made for, and keeps only its tensors' dtypes and shapes."""
    return np.broadcast_to(np.empty((), leaf.dtype), leaf.shape) if isinstance(leaf, np.ndarray) else leaf


class _Node:
    """What the calls with arguments of one description have in common."""

    def __init__(self, choose: Callable[[Sequence[int] | None, bool], Plan | None], plan: Plan) -> None:
        self.choose, self.steps = choose, _Steps(plan)
        if self.steps.returned != plan.graphs.seeded:
            self.steps = _Steps(choose(self.steps.returned, False) or plan)
        footprint = Footprint(plan.graphs.forward)
        self.written, self.is_random = footprint.written_inputs, footprint.conduct.is_random

    def __call__(self, inputs: list[Any]) -> object:
        if self.steps.graphs.overwritten and (views := self._check_overwritten(inputs)):
            copies = {at: inputs[at].clone() for at in views}  # torch lets a node write to a view only if that is all
            result = self([copies.get(at, each) for at, each in enumerate(inputs)])
            for at, copy in copies.items():
                inputs[at].copy_(copy)
            return result
        call = _Call(self, inputs)
        made, steps = _apply(call, *inputs), call.steps
        if steps.is_one_tensor:
            return made[0]
        outputs, call.outputs = call.outputs, []
        for position, index in steps.places:
            outputs[position] = made[index]
        return steps.graphs.result.build(outputs)

    def _check_overwritten(self, inputs: Sequence[Any]) -> list[int]:
        """Before anything is written. Returns those of them that are views."""
        graphs = self.steps.graphs
        addresses = [
            each.untyped_storage().data_ptr() for each in inputs if isinstance(each, torch.Tensor) and each.numel()
        ]
        for tensor in map(inputs.__getitem__, graphs.overwritten):
            if tensor.is_leaf and tensor.requires_grad:
                raise RuntimeError("a leaf Variable that requires grad is being used in an in-place operation")
            if addresses.count(tensor.untyped_storage().data_ptr()) > 1:
                message = f"{graphs.forward.name} writes to an argument that shares memory with another"
                raise GradientError(message, help="pass a clone()")
        return [at for at in graphs.overwritten if inputs[at]._is_view()]


class _Steps:
    """A plan, with what each call would otherwise work out from it."""

    def __init__(self, plan: Plan) -> None:
        graphs = self.graphs = plan.graphs
        assert graphs.backward is not None
        self.plan, self.backward_graph = plan, graphs.backward
        values, inputs = graphs.forward.outputs, graphs.forward.inputs
        unchanged = [value for at, value in enumerate(inputs) if at not in graphs.overwritten]
        self.returned = [at for at in graphs.differentiable if values[at] not in unchanged]  # they go through autograd
        indices = {values[position]: index for index, position in enumerate(self.returned)}
        self.places = [
            (at, indices[value]) for at, value in enumerate(values[: graphs.result.count()]) if value in indices
        ]
        self.is_one_tensor = graphs.result == LEAF and self.returned == [0]
        kinds = [value.type for value in graphs.backward.inputs]
        self.tensors = [at for at, kind in zip(graphs.saved, kinds) if kind == TENSOR]
        self.others = [(index, at) for index, (at, kind) in enumerate(zip(graphs.saved, kinds)) if kind != TENSOR]


class _Call:
    """Its inputs are kept as they were, in case the backward pass has to run the function again."""

    __slots__ = ("inputs", "node", "others", "outputs", "random_state", "steps", "versions")

    def __init__(self, node: _Node, inputs: list[Any]) -> None:
        self.node, self.steps, self.inputs = node, node.steps, inputs
        if node.written:
            self.inputs = [each.clone() if at in node.written else each for at, each in enumerate(inputs)]
        self.versions = _versions(self.inputs)
        self.random_state = torch.get_rng_state() if node.is_random else None
        self.others: list[tuple[int, object]] = []
        self.outputs: list[object] = []

    def forward(self, context: TorchObject, inputs: tuple[object, ...]) -> tuple[object, ...]:
        steps = self.steps
        results = [*as_results(steps.plan.forward(*inputs), steps.graphs.forward)]
        for position in steps.returned:
            if results[position]._is_view():
                results[position] = _own(results[position], [*inputs, *results[: len(steps.graphs.output_types)]])
        values = [*inputs, *results]
        context.save_for_backward(*[values[at] for at in steps.tensors])
        context.set_materialize_grads(False)
        context.call = self
        if steps.others:
            self.others = [(index, values[at]) for index, at in steps.others]
        if not steps.is_one_tensor:
            context.mark_dirty(*[inputs[at] for at in steps.graphs.overwritten])
            self.outputs = results
        return tuple([results[position] for position in steps.returned])

    def backward(self, context: TorchObject, cotangents: tuple[object, ...]) -> list[object]:
        steps, saved = self.steps, [*context.saved_tensors]
        seeds = [position for position, cotangent in zip(steps.returned, cotangents) if cotangent is not None]
        given = [cotangent for cotangent in cotangents if cotangent is not None]
        gradients: list[object] = [None] * len(self.inputs)
        reached: Sequence[int]
        if seeds == steps.graphs.seeded and not torch.is_grad_enabled():
            for index, value in self.others:
                saved.insert(index, value)
            reached, found = steps.graphs.reached, as_results(steps.plan.backward(*saved, *given), steps.backward_graph)
        else:
            reached, found = self._run_again(seeds, given)
        for position, gradient in zip(reached, found):
            gradients[position] = gradient
        if not _keeps_graph():
            self.inputs, self.others = [None] * len(gradients), []
        return gradients

    def _run_again(self, seeds: list[int], cotangents: list[object]) -> tuple[Sequence[int], Sequence[object]]:
        """For a gradient that must itself have one, or that is of other outputs than were expected."""
        node, name = self.node, self.steps.graphs.forward.name
        if _versions(self.inputs) != self.versions:
            raise GradientError(f"a tensor that the gradient of {name} needs has been modified by an inplace operation")
        if (plan := node.choose(seeds, True)) is None:
            raise GradientError(f"{name} has been differentiated in too many ways")
        if seeds and not torch.is_grad_enabled() and (expected := node.choose(seeds, False)):
            node.steps = _Steps(expected)
        inputs = [each.clone() if at in node.written else each for at, each in enumerate(self.inputs)]
        with _drawing_from(self.random_state):
            results = as_results(plan.forward(*inputs, *cotangents), plan.graphs.forward)
        return plan.graphs.reached, results[len(plan.graphs.output_types) :]


def _versions(inputs: Sequence[object]) -> list[int]:
    return [each._version for each in inputs if isinstance(each, torch.Tensor) and not each.is_inference()]


def _own(view: TorchObject, others: Sequence[TorchObject]) -> TorchObject:
    """torch forbids writes to a view that a node returns. That is needless if nothing else shows its memory."""
    addresses = [each.untyped_storage().data_ptr() for each in others if isinstance(each, torch.Tensor)]
    return view.detach() if addresses.count(view.untyped_storage().data_ptr()) == 1 else view


@contextlib.contextmanager
def _drawing_from(state: TorchObject) -> Iterator[None]:
    with torch.random.fork_rng(devices=[], enabled=state is not None):
        if state is not None:
            torch.set_rng_state(state)
        yield


class ScriptFunction(torch.autograd.Function):  # type: ignore[misc,name-defined]
    """A tensor's `grad_fn` is named after this class."""

    @staticmethod
    def forward(context: TorchObject, call: _Call, *inputs: object) -> object:
        return call.forward(context, inputs)

    @staticmethod
    def backward(context: TorchObject, *cotangents: object) -> object:
        return None, *context.call.backward(context, cotangents)


class RecordedScriptFunction(torch.autograd.Function):  # type: ignore[misc,name-defined]
    @staticmethod
    def forward(context: TorchObject, forward: Callable[..., object], backward: object, *_: object) -> object:
        context.set_materialize_grads(False)
        context.pull_back = backward
        return forward(context)

    @staticmethod
    def backward(context: TorchObject, *cotangents: object) -> object:
        if (pull_back := context.pull_back) is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time: pass retain_graph=True the first time"
            )
        if not _keeps_graph():
            context.pull_back = None
        return None, None, *pull_back(cotangents)


_apply = super(torch.autograd.Function, ScriptFunction).apply  # the Python layer above it only serves torch.func
_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
_apply_on_tape = RecordedScriptFunction.apply
