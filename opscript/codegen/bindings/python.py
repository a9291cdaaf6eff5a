"""The `python` target: a module that registers the operators when it is imported, and its stub."""

from __future__ import annotations

import re
from collections.abc import Sequence

from opscript.codegen.bindings.listing import Entry, grouped
from opscript.codegen.bindings.signatures import PythonFile, docstring, string
from opscript.errors import SchemaError
from opscript.types.values import python_name

# mypy's rules for overloads are not those of schemas, and it lets no field of a tuple be called `count`.
UNCHECKED_OVERLOADS = '# mypy: disable-error-code="assignment,misc,override,overload-cannot-match,overload-overlap"'
# Python itself reads these from a module.
_SPECIAL = re.compile(r"__(all|builtins|cached|class|debug|dict|dir|doc|file|getattr|loader|name|package|path|spec)__")


def render(namespace: str, entries: Sequence[Entry], c_library: str | None) -> dict[str, str]:
    functions = by_function(entries)
    stub = PythonFile(functions)
    stubs = [
        stub.stub(name, [form for entry in group for form in stub.typed(entry.schema, "Array")], _doc(group))
        for name, group in functions.items()
    ]
    classes = stub.result_classes()

    file = PythonFile([*functions, *stub.results.values()])
    library = file.fresh("_library")
    bindings = file.use("opscript.ops.library.bindings", "Bindings")
    setup = [file.bracketed(f"{library} = {bindings}(", [string(namespace), *library_options(entries, c_library)])]
    for (fields, _), name in stub.results.items():
        setup.append(file.bracketed(f"{name} = {library}.result_class(", list(map(string, fields))))
    definitions = [definition(file, library, name, group) for name, group in functions.items()]
    return {
        f"{namespace}.py": module_text(file, namespace, "\n".join(setup), definitions),
        f"{namespace}.pyi": _with_waivers(
            "\n\n".join([f"{UNCHECKED_OVERLOADS}\n{stub.header(_title(namespace))}", *classes, *stubs])
        ),
    }


def by_function(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    functions = grouped(entries, lambda entry: python_name(entry.name))
    for name, (first, *others) in functions.items():
        if _SPECIAL.fullmatch(name) or not name.isidentifier():
            raise SchemaError(f"a Python module cannot have a function called {name}", first.span)
        for other in others:
            if other.name != first.name:
                raise SchemaError(f"{other.name} and {first.name} are both called {name} in Python", other.span)
    return functions


def definition(file: PythonFile, library: str, name: str, entries: Sequence[Entry]) -> str:
    """The signature and the docstring of a function, under a decorator that supplies its body."""
    overloads = []
    for entry in entries:
        options = [string(str(entry.schema)), *_kernel_options(file, entry, f"{library}.IN_C")]
        options += ["method=True"] * entry.is_method
        overloads.append(file.bracketed(f"{library}.overload(", options, "),", "    "))
    parameters = file.parameters(entries[0].schema) if len(entries) == 1 else ["*args", "**kwargs"]
    decorator = "".join([f"@{library}.function(\n", *(f"{overload}\n" for overload in overloads), ")"])
    return "\n".join([decorator, file.bracketed(f"def {name}(", parameters, "):"), docstring(_doc(entries))])


def library_options(entries: Sequence[Entry], c_library: str | None) -> list[str]:
    needed = c_library is not None and any(entry.c_kernels for entry in entries)
    return [f"c_library={string(str(c_library))}", "beside=__file__"] if needed else []


def _kernel_options(file: PythonFile, entry: Entry, in_c: str) -> list[str]:
    kernels = {key: string(path) for key, path in entry.kernels.items()}
    by_dtype = {dtype: string(path) for dtype, path in entry.by_dtype.items()}
    # The glue picks among the C kernels, so it takes every dtype that has no kernel in Python.
    if None in entry.c_kernels or (entry.c_kernels and not kernels.keys() - {"Meta"}):
        kernels = {"CPU": in_c} | kernels
    else:
        by_dtype |= {dtype: in_c for dtype in entry.c_kernels if dtype}
    options = [f"{key}={kernel}" for key, kernel in kernels.items()]
    if by_dtype:
        items = [f"{string(dtype)}: {kernel}" for dtype, kernel in by_dtype.items()]
        options.append(file.bracketed("by_dtype={", items, "},", " " * 8).strip().removesuffix(","))
    return options


def module_text(file: PythonFile, namespace: str, setup: str, definitions: Sequence[str], imports: str = "") -> str:
    header = file.header(_title(namespace))
    if imports:
        header = header.replace("from opscript", f"{imports}\nfrom opscript", 1)
    return _with_waivers("\n\n\n".join([f"{header}\n\n{setup}", *definitions]))


def _title(namespace: str) -> str:
    return f"The operators of `{namespace}`."


def _doc(entries: Sequence[Entry]) -> str:
    prose = dict.fromkeys(entry.doc for entry in entries if entry.doc)
    return "\n\n".join([*prose, "\n".join(str(entry.schema) for entry in entries)])


def _with_waivers(text: str) -> str:
    """Tell ruff of what comes from the listing and cannot be helped: long schemas and the names l, I and O."""
    codes = ["E501"] * any(len(line) > 88 for line in text.split("\n"))
    codes += ["E741", "E743"] * bool(re.search(r"[ (][lIO][,:=()]", text))
    return f"# ruff: noqa: {', '.join(codes)}\n" * bool(codes) + text + "\n"
