"""The graphs of an archive's methods in the cache, so that the front end sees each archive once."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from opscript.codegen.native.runtime import keys
from opscript.ir import Graph
from opscript.jit.loading.torchscript.archive import FunctionSource, TorchScriptArchive
from opscript.jit.modules.freezing import Model
from opscript.jit.modules.module import Compiled
from opscript.jit.runtime import stored
from opscript.jit.runtime.fingerprints import fingerprint_of, is_built_in
from opscript.ops.core import registry
from opscript.types import ANY


class RememberedMethods:
    """A graph is kept only if it needs no more than these classes and constants, and built-in operators."""

    def __init__(
        self, archive: TorchScriptArchive, model: Model, classes: Sequence[type], constants: Sequence[object]
    ) -> None:
        self._model, holder = model, Graph()
        holder.constant(tuple(constants), ANY)
        fingerprint = fingerprint_of(holder) if registry.is_built_in("aten") else None
        names = [f"{cls.__module__}.{cls.__name__}" for cls in classes]
        self._key = fingerprint and keys.key_for("method", archive.digest, names, fingerprint.outline)
        self._known = [*classes, *(fingerprint.objects if fingerprint else ())]

    def get(self, function: FunctionSource, compile: Callable[[FunctionSource], Compiled]) -> Compiled:
        key = self._key and keys.digest(self._key, function.filename, function.tree.lineno)
        match key and stored.recall(key, self._known):
            case Graph() as graph, list(names), dict(defaults):
                return Compiled(graph, stored.signature_of(names, defaults))
        compiled = graph, signature = compile(function)
        if key and not self._model.missing_operators and is_built_in(graph):
            stored.store(key, (graph, *stored.plain_signature(signature)), self._known)
        return compiled
