"""Arguments from the command line and from NumPy's files, and results back to them."""

from __future__ import annotations

import ast
import io
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import opscript
from opscript import types
from opscript.cuda.arrays import map_tensors
from opscript.errors import Error, did_you_mean
from opscript.types import TensorType, TupleType, Type
from opscript.types.checking import Converter

Arguments = tuple[list[object], dict[str, object]]


def read_arguments(function: Any, inputs: Sequence[str]) -> Arguments:
    declared = {argument.name: argument.type for argument in function.schema.arguments}
    positional: list[object] = []
    keywords: dict[str, object] = {}
    for text in inputs:
        found = None if os.path.exists(text) else re.fullmatch(r"([^\W\d][\w./:]*)=(.*)", text, re.DOTALL)
        if found:
            if (name := _parameter(found[1])) not in declared:
                hint = did_you_mean(name, declared) or f"it takes {', '.join(declared) or 'nothing'}"
                raise Error(f"there is no argument '{found[1]}'", help=hint)
            keywords[name] = _read_value(found[2], declared[name])
        elif text.endswith(".npz"):
            arrays = {_parameter(name): array for name, array in _read_file(text).items()}
            positional += [arrays.pop(name) for name in list(arrays) if re.fullmatch(r"arr_\d+", name)]
            keywords |= {name: _as_declared(array, declared.get(name, types.ANY)) for name, array in arrays.items()}
        else:
            positional.append(_read_value(text, [*declared.values(), types.ANY][min(len(positional), len(declared))]))
    try:
        function.signature.bind(*positional, **keywords)
    except TypeError as error:
        raise Error(str(error), help=f"the function is {function.schema}") from None
    return positional, keywords


def _parameter(name: str) -> str:
    """An ONNX input called "input.1" is the parameter `input_1`."""
    return re.sub(r"\W", "_", name)


def _read_value(text: str, type_: Type) -> object:
    if text.endswith((".npy", ".npz")) and type_ is not types.STR:
        return _as_declared(_read_file(text), type_)
    if found := re.fullmatch(r"[\[(](.*\.npy)\s*,?\s*[\])]", text):
        return _as_declared([_read_file(name.strip()) for name in found[1].split(",")], type_)
    try:
        literal = float(text) if text.lstrip("+-") in ("inf", "nan") else ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        if not {types.STR, types.ANY} & {*types.members(type_)}:
            raise Error(f"{text!r} is neither a .npy or .npz file nor a Python literal") from None
        return text
    return text if type_ is types.STR and not isinstance(literal, str) else _as_declared(literal, type_)


def _read_file(path: str) -> Any:
    try:
        loaded = np.load(path, allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile):
        hint = "write it with numpy.save or numpy.savez; arrays of objects are never loaded"
        raise Error(f"{path} is not a whole NumPy file of plain arrays", help=hint) from None


class _Literal(Converter):
    """A literal becomes a tensor where one is wanted, and an array of rank 0 a number. The call checks the rest."""

    def convert(self, value: object, type_: Type, path: str = "") -> Any:
        type_ = types.without(type_, types.NONE)
        return value if isinstance(type_, types.UnionType) else super().convert(value, type_, path)

    def convert_leaf(self, value: object, type_: Type, path: str) -> object:
        match value, type_:
            case np.ndarray(ndim=0), types.BOOL | types.INT | types.FLOAT | types.STR:
                return value.item()
            case int() | float() | complex() | list() | tuple(), TensorType(dtype):
                return np.asarray(opscript.tensor(value, dtype=dtype))
            case list(), TupleType(items) if len(items) == len(value):
                return self.convert(tuple(value), type_)
        return value


_as_declared = _Literal().convert


def moved(arguments: Arguments, device: str) -> Any:
    return map_tensors(lambda array: opscript.Tensor(array).to(device), arguments)


def on_host(value: object) -> object:
    return value.numpy(force=True) if isinstance(value, opscript.Tensor) else value


def named_results(value: object, name: str = "") -> Iterator[tuple[str, object]]:
    """The parts of a result under dotted names. A part with no name of its own goes by its position."""
    if isinstance(value, dict):
        parts = list(value.items())
    elif isinstance(value, tuple) or (isinstance(value, list) and not all(map(np.isscalar, value))):
        parts = list(zip(getattr(value, "_fields", range(len(value))), value))
    else:
        parts = list(vars(value).items()) if hasattr(value, "__dataclass_fields__") else []
    if not parts:
        yield name or "result", value
    for key, part in parts:
        yield from named_results(part, f"{name}.{key}" if name else str(key))


def describe(name: str, value: object) -> str:
    if not isinstance(value, np.ndarray):
        return f"{name} = {value!r}"
    text = np.array2string(value, separator=", ")
    return f"{name}: {value.dtype}{list(value.shape)} =" + ("\n" if "\n" in text else " ") + text


def save_results(results: dict[str, Any], path: Path) -> None:
    from opscript.codegen.bindings.output import replace_files

    arrays = {name: np.asarray(value) for name, value in results.items() if value is not None}
    for name, array in arrays.items():
        if array.dtype.kind in "OV":
            raise Error(f"a NumPy file cannot hold the result '{name}'", help="leave out --out to print it")
    buffer = io.BytesIO()
    if path.suffix == ".npz":
        with zipfile.ZipFile(buffer, "w") as archive:  # `np.savez` cannot write a result called "file"
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    elif len(arrays) == 1:
        np.save(buffer, next(iter(arrays.values())))
    else:
        raise Error(f"a .npy file holds one array, and there are {len(arrays)} results", help="write a .npz file")
    replace_files({path: buffer.getvalue()})
