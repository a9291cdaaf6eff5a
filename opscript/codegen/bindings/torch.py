"""The `torch` target: a module that registers the schemas and their kernels with `torch.library`."""

from __future__ import annotations

import functools
import keyword
import re
from collections.abc import Sequence

from opscript import types
from opscript.codegen.bindings import python
from opscript.codegen.bindings.listing import Entry
from opscript.codegen.bindings.signatures import PythonFile, string
from opscript.errors import SchemaError
from opscript.ops.library.conformance import writes_container
from opscript.schema import Argument
from opscript.types import GenericType, TensorType, TupleType, Type, UnionType
from opscript.types.values import MEMORY_FORMATS

_ATOMS: set[Type] = {
    types.BOOL,
    types.INT,
    types.FLOAT,
    types.COMPLEX,
    types.STR,
    types.DTYPE,
    types.DEVICE,
    types.NONE,
}
_ATOMS |= {types.LAYOUT, types.MEMORY_FORMAT, types.ANY, types.TENSOR, types.SCALAR}
# Words of TorchScript's own language, which its schema parser does not take for names.
_RESERVED = frozenset(keyword.kwlist) - {"from", "async", "await", "lambda", "yield", "try", "except", "finally"}
_RESERVED -= {"nonlocal"}


def render(namespace: str, entries: Sequence[Entry], c_library: str | None, module: str) -> dict[str, str]:
    for entry in entries:
        if problem := _problem(entry):
            raise SchemaError(f"the torch target cannot take {problem}, in {entry.schema.full_name}", entry.span)
    if module == "torch":
        raise SchemaError("the bindings would take the place of torch itself", entries[0].span)
    functions = python.by_function(entries)
    file = PythonFile(functions)
    torch, library = file.fresh("torch"), file.fresh("_library")
    bindings = file.use("opscript.ops.library.torch_bindings", "TorchBindings")
    definitions = [python.definition(file, library, name, group) for name, group in functions.items()]
    setup = file.bracketed(
        f"{library} = {bindings}(", [string(namespace), torch, *python.library_options(entries, c_library)]
    )
    imports = "import torch" + f" as {torch}" * (torch != "torch")
    return {f"{module}.py": python.module_text(file, namespace, setup, definitions, imports)}


def _problem(entry: Entry) -> str | None:
    schema = entry.schema
    for name in (entry.name, schema.overload_name, *(item.name for item in (*schema.arguments, *schema.returns))):
        if name in _RESERVED or not name.isascii():
            return f"the name '{name}'"
    for item in (*schema.arguments, *schema.returns):
        if not _is_expressible(item.type) or "SymFloat" in item.declared.spelling:
            return f"the type {item.declared.spelling}"
        if writes_container(item):  # torch hands a kernel copies of lists and dicts
            return f"a write to the container {item}"
        if not _has_readable_default(item):
            return f"the default {item}"
    return None


@functools.cache
def _is_expressible(type_: Type) -> bool:
    match type_:
        case UnionType() if types.NONE in type_.members:
            return _is_expressible(types.without(type_, types.NONE))
        case GenericType("List" | "Dict") | TupleType(fields=None):
            return all(map(_is_expressible, type_.children))
    return type_ in _ATOMS if not isinstance(type_, TensorType) else type_ == types.TENSOR


def _has_readable_default(argument: Argument) -> bool:
    value = argument.default_value
    if isinstance(value, list):
        if any(isinstance(item, str | list | tuple) for item in value):
            return False
        if isinstance(argument.type, UnionType) and (argument.default_text or "").startswith("["):
            return False
    if isinstance(value, str):
        return value.isascii() and argument.default_text not in MEMORY_FORMATS[1:]
    return not isinstance(value, tuple) and not re.search(r"\b(inf|nan|0x\w+)\b", argument.default_text or "")
