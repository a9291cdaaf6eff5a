"""opscript's own stubs, for the eager API. Run this module to write them again after adding an operator."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from attrs import evolve

import opscript
from opscript import types
from opscript.codegen.bindings.output import write_changed
from opscript.codegen.bindings.python import UNCHECKED_OVERLOADS
from opscript.codegen.bindings.signatures import PythonFile
from opscript.ops.core import naming
from opscript.ops.core.registry import names_in
from opscript.ops.eager import modules
from opscript.ops.eager.functions import RESULT_CLASSES
from opscript.ops.eager.tensor import SPECIAL_METHODS, Tensor
from opscript.schema import FunctionSchema
from opscript.types.values import python_name

FOLDER = Path(opscript.__file__).parent / "stubs"
_FILES = {"": "functions", "nn.functional": "functional", "linalg": "linalg", "fft": "fft", "special": "special"}


def render() -> dict[str, str]:
    files = {f"{name}.pyi": _module(module) for module, name in _FILES.items()}
    return files | {"methods.pyi": _methods(), "__init__.pyi": ""}


def _members(module: str) -> Iterator[tuple[str, list[FunctionSchema]]]:
    """The public names, leaving out those that belong to another module."""
    elsewhere = tuple(f"{name}_" for name in naming.MODULES if name)
    for name in naming.member_names(module):
        overloads = naming.find_member(module, name)
        if overloads and name[0].isalpha() and name == python_name(name) and not name.startswith(elsewhere):
            yield name, _with_optional_out([operator.schema for operator in overloads.operators])


def _with_optional_out(schemas: Sequence[FunctionSchema]) -> list[FunctionSchema]:
    """An overload that only adds `out` is written as an optional argument of the one that it adds to."""
    merged = {schema.arguments: schema for schema in schemas}
    for schema in schemas:
        last = schema.arguments[-1] if schema.arguments else None
        if last and last.name == "out" and (base := merged.get(key := schema.arguments[:-1])):
            out = evolve(last, declared=last.declared._replace(type=types.optional(last.type)), default_text="None")
            merged[key] = evolve(base, arguments=(*key, out))
            merged.pop(schema.arguments, None)
    return list(merged.values())


def _module(module: str) -> str:
    constants = {} if module else {**dict.fromkeys(modules.DTYPE_NAMES, types.DTYPE), **_constant_types()}
    written = () if module else (*constants, *opscript._HOMES, *opscript._SUBMODULES)
    members = {name: schemas for name, schemas in _members(module) if name not in written}
    shared = module == "nn.functional"  # it has all of ATen too, which need not be written twice
    file = PythonFile([*members, *(modules.DTYPE_NAMES if shared else constants)], math.inf)
    if shared:
        members = {n: s for n, s in members.items() if naming.find_member(module, n) is not naming.find_member("", n)}
    stubs = [f"{name}: {file.annotation(type_, 'Tensor', given=False)}" for name, type_ in constants.items()]
    for name, schemas in members.items():
        stubs.append(file.stub(name, [form for schema in schemas for form in file.typed(_as_input(schema), "Tensor")]))
    stubs += ["from opscript.stubs.functions import *  # type: ignore[no-redef]"] * shared
    return _text(file, f"The functions of `{f'opscript.{module}'.rstrip('.')}`.", stubs)


def _constant_types() -> dict[str, types.Type]:
    return {name: types.type_of(value) for name, value in modules.CONSTANTS.items()}


def _as_input(schema: FunctionSchema) -> FunctionSchema:
    """torch's functions call `self` "input"."""
    if any(argument.name == "input" for argument in schema.arguments):
        return schema
    return evolve(schema, arguments=tuple(evolve(a, name="input") if a.name == "self" else a for a in schema.arguments))


def _methods() -> str:
    written = {prefix + name for name in vars(Tensor) for prefix in ("", naming.PROPERTY_PREFIX)}  # none is lazy yet
    members = {name: schemas for name, schemas in _members("Tensor") if name not in written}
    file = PythonFile([name.removeprefix(naming.PROPERTY_PREFIX) for name in members], math.inf)
    tensor, anything = file.use("opscript.typing", "Tensor"), file.use("builtins", "object")
    stubs = ["class Methods:"]
    properties = {name for name in names_in("tensor") if name.startswith(naming.PROPERTY_PREFIX)}
    for name, schemas in members.items():
        schemas = [schema for schema in schemas if schema.arguments and schema.arguments[0].type == types.TENSOR]
        schemas = [schema for schema in schemas if all(argument.name != "self" for argument in schema.arguments[1:])]
        forms = [form for schema in schemas for form in file.typed(schema, "Tensor", method=True)]
        if is_property := name in properties:
            name = name.removeprefix(naming.PROPERTY_PREFIX)
            stubs.append(f"    @{file.use('builtins', 'property')}")
        elif naming.PROPERTY_PREFIX + name in properties or not forms:
            continue
        if name in RESULT_CLASSES:
            spelt = file.use("opscript.ops.eager.tensor", "device" if name == "device" else "Size")
            forms = [(parameters, spelt if is_property or "[" in result else result) for parameters, result in forms]
        stubs.append(file.stub(name, forms, indent="    "))
    for special in SPECIAL_METHODS:
        operands = ["self", f"other: {anything}", f"value: {anything}"][: SPECIAL_METHODS[special]]
        stubs.append(file.stub(special, [(operands, "None" if len(operands) == 3 else tensor)], indent="    "))
    return _text(file, "The methods and attributes of `Tensor`.", stubs)


def _text(file: PythonFile, title: str, stubs: list[str]) -> str:
    classes = file.result_classes()
    header = file.header(f"{title} To renew them: python -m {__spec__.name}.")
    return "\n\n".join([f"{UNCHECKED_OVERLOADS}\n{header}", *classes, "\n".join(stubs)]) + "\n"


if __name__ == "__main__":
    check = sys.argv[1:] == ["--check"]
    stale = write_changed(FOLDER, render(), check=check)
    print(f"{'stale' if check else 'renewed'}: {', '.join(path.name for path in stale) or 'none'}")
    sys.exit(check and bool(stale))
