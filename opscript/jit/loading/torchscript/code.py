"""Compiling an archive's functions: what each global name in their code means."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Sequence

from opscript.errors import FormatError, ScriptError
from opscript.formats.archive import expecting
from opscript.formats.building import RESHAPING_IN_PLACE
from opscript.formats.building import Builder as Emitter
from opscript.ir import Block, Exit, Kind, Value
from opscript.jit.frontend import (
    Arguments,
    Definition,
    FunctionBuilder,
    Intrinsic,
    Item,
    Source,
    compile_function,
    torch_intrinsics,
)
from opscript.jit.frontend.torch_intrinsics import TORCH
from opscript.jit.loading.torchscript import operators
from opscript.jit.loading.torchscript.archive import ClassSource, FunctionSource, TorchScriptArchive
from opscript.jit.loading.torchscript.definitions import ANY_CONTAINERS, Definitions
from opscript.jit.loading.torchscript.remembered import RememberedMethods
from opscript.jit.loading.torchscript.rewriting import Rewriter
from opscript.jit.modules.freezing import Model
from opscript.jit.modules.module import Compiled, ScriptObject, is_special
from opscript.types import (
    ANY,
    BOOL,
    FLOAT,
    INT,
    NEVER,
    SCALAR,
    ClassType,
    TensorType,
    TupleType,
    Type,
    is_subtype,
    join,
    members,
)
from opscript.types.values import TYPE_OF_CLASS

_OPERATOR_CALL = re.compile(r"(?<![\w.])(torch\.\w+|ops\.\w+\.\w+)\(")
_CLASS_OF_TYPE = {type_: cls for cls, type_ in TYPE_OF_CLASS.items()}
_CLASS_OF_TYPE |= {ANY_CONTAINERS[cls.__name__]: cls for cls in (list, tuple, dict)}


def _on_values(expand: Callable[..., object]) -> Intrinsic:
    """An intrinsic whose arguments are all values, and that may return a constant in place of a value."""

    def run(b: FunctionBuilder, arguments: Arguments) -> Value:
        keywords = {name: b.value(item) for name, item in arguments.keywords.items()}
        result = expand(b, *map(b.value, arguments.positional), **keywords)
        return result if isinstance(result, Value) else b.constant(result)

    return Intrinsic(run)


def _on_type(expand: Callable[..., Value], position: int = 0) -> Intrinsic:
    """An intrinsic that takes a type, then values."""

    def run(b: FunctionBuilder, arguments: Arguments) -> Value:
        items = list(arguments.positional)
        return expand(b, b.type_named(items.pop(position)), *map(b.value, items))

    return Intrinsic(run)


def _annotate(b: FunctionBuilder, type_: Type, value: Value) -> Value:
    """It also spells TorchScript's implicit conversion of a tensor to a number."""
    if isinstance(value.type, TensorType) and type_ in (INT, FLOAT, SCALAR):
        return b.operator({INT: "aten::Int", FLOAT: "aten::Float", SCALAR: "aten::item"}[type_], value)
    return b.refine(value, type_)


def _isinstance(b: FunctionBuilder, type_: Type, value: Value) -> Value:
    """Unlike Python's, it looks inside containers, and a bool is not an int."""
    if is_subtype(value.type, type_):
        return b.constant(True)
    classes = tuple(each.cls if isinstance(each, ClassType) else _CLASS_OF_TYPE.get(each) for each in members(type_))
    if None in classes or (int in classes and is_subtype(BOOL, value.type)):
        return b.operator("torchscript::isinstance", value, b.constant(str(type_)))
    return b.operator("py::isinstance", value, b.constant(classes, ANY))


def _index(b: FunctionBuilder, container: Value, index: Value) -> Value:
    if isinstance(container.type, TupleType):
        items = container.type.items
        type_ = items[index.constant] if index.is_constant else join(*items)
        return b.emit(Kind.TUPLE_INDEX, [container, index], type_)
    return b.operator("prim::ModuleContainerIndex" if _class_of(container) else "py::getitem", container, index)


def _class_of(value: Value) -> type[ScriptObject] | None:
    cls = value.type.cls if isinstance(value.type, ClassType) else None
    return cls if cls is not None and issubclass(cls, ScriptObject) else None


def _get(b: FunctionBuilder, owner: Value, name: Value) -> object:
    if (cls := _class_of(owner)) is None:
        if is_special(name.constant):
            raise b.error(f"{owner.type} has no attribute '{name.constant}'")
        return b.attribute(owner, name.constant)
    if name.constant in cls.__layout__.constants:
        return cls.__layout__.constants[name.constant]
    return b.emit(Kind.GET_ATTR, [owner], _attribute_type(b, owner, name.constant), name=name.constant)


def _set(b: FunctionBuilder, owner: Value, name: Value, value: Value) -> None:
    _attribute_type(b, owner, name.constant)
    b.add(Kind.SET_ATTR, [owner, value], name=name.constant)


def _attribute_type(b: FunctionBuilder, owner: Value, name: str) -> Type:
    if (cls := _class_of(owner)) is None or name not in cls.__layout__.attributes:
        raise b.error(f"{owner.type} has no attribute '{name}'")
    return cls.__layout__.attributes[name]


def _run_now(b: FunctionBuilder, arguments: Arguments) -> Item:
    return b.call(arguments.positional[0], Arguments(arguments.positional[1:]))


_INTRINSICS: dict[str, object] = {
    "range": range,
    "annotate": _on_type(_annotate),
    "unchecked_cast": _on_type(lambda b, type_, value: b.refine(value, type_)),
    "uninitialized": _on_type(FunctionBuilder.placeholder),
    "isinstance": _on_type(_isinstance, 1),
    "getattr": _on_values(_get),
    "fork": Intrinsic(_run_now),
    "awaitable": Intrinsic(_run_now),
    "<display>": torch_intrinsics.annotate,
    "<no_grad>": TORCH["no_grad"],
    "<get>": _on_values(_get),
    "<set>": _on_values(_set),
    "<index>": _on_values(_index),
}
# The operators that are printed as Python's builtins.
_BUILTINS = {"int": "Int", "float": "Float", "bool": "Bool", "str": "str", "sorted": "sorted", "print": "print"}


class Code:
    def __init__(self, archive: TorchScriptArchive, model: Model) -> None:
        self.archive, self.model = archive, model
        self.definitions = Definitions(archive, model, functools.cache(self._method))
        self.remembered: RememberedMethods | None = None  # once the model is loaded
        self._compiled: dict[FunctionSource, Compiled | FormatError] = {}
        self._sources = functools.cache(Source)
        model.find_missing = self._undefined_operators

    def _method(self, function: FunctionSource) -> Compiled:
        return self.remembered.get(function, self.compile) if self.remembered else self.compile(function)

    def compile(self, function: FunctionSource) -> Compiled:
        if function not in self._compiled:
            name = f"{function.filename}: function '{function.tree.name}'"
            self._compiled[function] = FormatError(f"{name} calls itself, which TorchScript does not allow")
            try:
                with expecting(name):
                    self._compiled[function] = self._compile(function)
            except FormatError as error:
                self._compiled[function] = error
        if isinstance(compiled := self._compiled[function], FormatError):
            raise compiled
        return compiled

    def _compile(self, function: FunctionSource) -> Compiled:
        definitions, arguments = self.definitions, function.tree.args
        defaults = [inspect.Parameter.empty] * (len(arguments.args) - len(arguments.defaults))
        defaults += map(definitions.literal, arguments.defaults)
        rewriter = Rewriter(definitions.type_of)
        tree = rewriter.rewrite(function.tree)

        def resolve(name: str) -> object:
            return rewriter.types[name] if name in rewriter.types else self._global(name)

        try:
            graph, signature = compile_function(
                Definition(tree, self._sources(function.filename, function.text), resolve)
            )
        except ScriptError as error:
            raise FormatError(error.message, error.span, error.help) from None
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(name, kind, default=each) for name, each in zip(signature.parameters, defaults)]
        return Compiled(graph, inspect.Signature(parameters))

    def _global(self, name: str) -> object:
        if name in _INTRINSICS:
            return _INTRINSICS[name]
        if name == "<call>":
            return _on_values(self._call_method)
        if name in _BUILTINS or name.startswith(("torch.", "ops.")):
            operator = f"aten::{_BUILTINS[name]}" if name in _BUILTINS else operators.operator_name(name)
            return _on_values(functools.partial(operators.call, operator, self.archive, self.model))
        if name.startswith("__torch__.") and name.endswith(".__new__"):
            cls = self.definitions.class_named(name.removesuffix(".__new__"))
            return Intrinsic(lambda b, _: b.refine(b.operator("py::new", b.constant(cls, ANY)), cls.__layout__.type))
        match self.archive.definitions.get(name):
            case FunctionSource() as function:
                return _on_values(lambda b, *values: self._call(b, function, values))
            case ClassSource():
                return _on_values(lambda b, *items: b.make_tuple(items, self.definitions.type_named(name)))
        return operators.Constant(self.definitions.named_constant(name))

    def _call(self, b: FunctionBuilder, function: FunctionSource, values: Sequence[Value]) -> Value:
        emitter = Emitter(b.block, b.span)
        if (result := self._emit_call(emitter, function, values)) is None:
            b.jump(emitter.block.exit, emitter.block.results)
        return result

    def _emit_call(self, emitter: Emitter, function: FunctionSource, values: Sequence[Value]) -> Value | None:
        """None if the call ends the block. A function that cannot be compiled fails only when it is reached."""
        try:
            graph, signature = self.compile(function)
        except FormatError as error:
            emitter.fail(NotImplementedError(str(error)))
            return None
        bound = signature.bind(*values)
        bound.apply_defaults()
        returns = graph.result_types()
        (result,) = emitter.add(Kind.CALL_FUNCTION, bound.args, *returns or [NEVER], callee=graph)
        if not returns:
            emitter.block.close(Exit.UNREACHABLE)
        return result if returns else None

    def _call_method(self, b: FunctionBuilder, owner: Value, name: Value, *values: Value) -> Value:
        if isinstance(owner.type, TensorType) and name.constant == "tolist":
            return b.operator("aten::tolist", owner)
        source = self.definitions.class_source(getattr(owner.type, "name", str(owner.type)))
        if name.constant not in source.methods:
            raise b.error(f"{owner.type} has no method '{name.constant}'")
        if _class_of(owner):
            return self._call(b, source.methods[name.constant], [owner, *values])
        return self._dispatch(b, source, name.constant, owner, values)

    def _dispatch(
        self, b: FunctionBuilder, interface: ClassSource, name: str, owner: Value, values: Sequence[Value]
    ) -> Value:
        """Call a method of an interface: a loop that runs once, and tries each class that may stand behind it."""
        returns = interface.methods[name].tree.returns
        result = self.definitions.type_of(returns) if returns else ANY
        body = Emitter(Block(), b.span)
        for each in self.definitions.implementations(interface):
            layout, arm = self.definitions.class_named(each).__layout__, Emitter(Block(), b.span)
            this = arm.add(Kind.REFINE, [owner], layout.type)
            if returned := self._emit_call(arm, self.definitions.class_source(each).methods[name], [*this, *values]):
                arm.block.close(Exit.BREAK, [returned])
            is_one = body.call("py::isinstance", owner, body.value(layout.type.cls, ANY))
            body.add(Kind.IF, [is_one], blocks=[arm.block, Block()])
        body.fail(TypeError(f"the object does not implement {interface.name}"))
        return b.emit(Kind.LOOP, [], result, blocks=[body.block])

    def _undefined_operators(self) -> set[str]:
        """Those of the whole archive, whether or not a call has come to them yet."""
        functions = [
            function
            for each in self.archive.definitions.values()
            for function in (each.methods.values() if isinstance(each, ClassSource) else [each])
        ]
        for function in functions:  # only types tell that an operator lacks an overload
            with contextlib.suppress(FormatError):
                self.compile(function)
        # Compiling leaves a block at its first missing operator, so the text is searched too.
        called = {name for text in {each.text for each in functions} for name in _OPERATOR_CALL.findall(text)}
        return {
            name
            for name in map(operators.operator_name, called)
            if not operators.is_defined(RESHAPING_IN_PLACE.get(name, name))
        }
