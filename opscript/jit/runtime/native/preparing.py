"""Compiling a graph for declared types, before any call and without running it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

from opscript.codegen.native.expressions import Unsupported
from opscript.codegen.native.signature import ArraySpec, ListSpec, SequenceSpec, Spec, leaves
from opscript.ir import Value
from opscript.jit.passes.specialize import infer_types
from opscript.jit.runtime.native.compilation import as_input
from opscript.jit.runtime.native.declared import Declaration, PreparedDescription
from opscript.jit.runtime.native.dispatch import Dispatcher
from opscript.jit.runtime.native.inputs import SpecReader, typical_example, zeros_for
from opscript.jit.runtime.native.signatures import History, kind_of
from opscript.types import Type
from opscript.types.sizes import Symbol


def examples_for(specs: Sequence[Spec], typical_sizes: Mapping[str, int]) -> tuple[Declaration, list[object]]:
    """Arguments that stand for the specs, and can pass the checks on the way to a dispatcher."""
    example = typical_example(list(leaves(specs)), typical_sizes)
    arguments = zeros_for(specs, example)
    typical = {key: size for key, size in example.items() if isinstance(key, Symbol)}
    return Declaration(dict(_by_id(specs, arguments)), typical), arguments


def _by_id(specs: Sequence[Spec], values: Sequence[object]) -> Iterator[tuple[int, Spec]]:
    for spec, value in zip(specs, values):
        if isinstance(spec, SequenceSpec) and isinstance(value, tuple):
            yield from _by_id(spec.items, value)
        elif isinstance(spec, ArraySpec | ListSpec):
            yield id(value), spec


def prepare(dispatcher: Dispatcher, declared: Declaration, *arguments: object) -> None:
    """One version for all sizes, or else one for those that are like the typical ones. Raises `VerifyError`."""
    general, guarded = (functools.partial(PreparedDescription, declared, each) for each in (True, False))
    try:
        specs = general(arguments, History()).specs
    except Unsupported:  # so do the calls, which then run in Python
        return
    if not dispatcher.is_new_declaration(specs):
        return
    types = infer_types(dispatcher.graph, [each if isinstance(each, Type) else None for each in map(as_input, specs)])
    kind = tuple(map(kind_of, arguments))
    if None not in dispatcher.splits and kind not in dispatcher.splits:
        dispatcher.versions.add(arguments, [general, guarded])
    if split := dispatcher.splits.get(None) or dispatcher.splits.get(kind):
        typical = {symbol.name: size for symbol, size in declared.typical.items()}
        for region in split.parts:
            if isinstance(region, Dispatcher):
                _prepare_region(region, types, typical)


def _prepare_region(region: Dispatcher, types: Mapping[Value, Type], typical: Mapping[str, int]) -> None:
    """Unless its inputs depend on what only a call can tell."""
    reader, inputs = SpecReader(), region.graph.inputs
    specs = [spec for value in inputs if (spec := reader.spec(types.get(value, value.type)))]
    if len(specs) == len(inputs) and not region.splits:
        declared, arguments = examples_for(specs, typical)
        region.versions.offer(arguments, functools.partial(PreparedDescription, declared, True))
