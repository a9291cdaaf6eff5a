"""One eager call that involves a GPU. Each is a kernel of its own, which is compiled when it is first needed."""

from __future__ import annotations

from collections.abc import Sequence

from opscript.cuda.arrays import device_arrays, map_tensors
from opscript.ops.core.devices import device_named, names_a_gpu
from opscript.ops.core.overloads import Overloads
from opscript.ops.eager import compiler, mirrors
from opscript.ops.eager.frameworks import framework_of
from opscript.ops.eager.tensor import Tensor, wrap
from opscript.types.containers import map_leaves


def call(overloads: Overloads, values: Sequence[object], names: tuple[str, ...], seen: Sequence[object]) -> object:
    """`seen` are the tensors among the values, as they were given."""
    operator, _ = overloads.match_values(values, names)
    result = mirrors.as_view(operator, overloads.caller(values, names), values)
    if result is NotImplemented:
        tensors = device_arrays(values)
        home = tensors[0].device if tensors else device_named(str(next(filter(names_a_gpu, values))))
        result = compiler.load().call_on_a_gpu(overloads, names, values, home)
    own = {id(each._array): each for each in seen if isinstance(each, Tensor)}
    if own or not (framework := next(filter(None, map(framework_of, seen)), None)):
        return map_leaves(lambda leaf: own[id(leaf)] if id(leaf) in own else wrap(leaf), result)
    for array in device_arrays(values) if operator.writes else ():
        framework.note_write(array)
    return map_tensors(framework.wrapper(), result)
