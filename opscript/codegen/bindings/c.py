"""The `c` target: a header with a prototype for each kernel, and the glue that boxes the kernels for opscript."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from importlib import resources

from opscript import types
from opscript.codegen.bindings.listing import Entry, grouped
from opscript.codegen.bindings.signatures import NOTICE
from opscript.errors import SchemaError
from opscript.ops.library.c_kernels import TABLE_SYMBOL
from opscript.ops.library.c_types import ATOMS, DLPACK_DTYPES, CType, c_name, c_type
from opscript.ops.library.conformance import writes_container
from opscript.schema import Argument

_GUIDE = """\
// A kernel returns 0, or `opscript_fail(...)`. Tensor arguments are contiguous, in row-major order, and may be
// written only where the schema says `!`. An argument that is None is NULL. A tensor in a result comes from
// `opscript_empty`, or is one of the arguments. Kernels may be called from several threads at once."""


def render(namespace: str, entries: Sequence[Entry]) -> dict[str, str]:
    entries = [entry for entry in entries if entry.c_kernels]
    check_symbols(entries)
    comment = f"// The kernels of `{namespace}`. {NOTICE}\n//\n{_GUIDE}"
    text = header(comment, namespace, entries, ["kernels.h"], list(map(declaration, entries)))
    glue = [
        f"// Boxes the kernels of `{namespace}`. Compile it with them. {NOTICE}",
        f'#include "{namespace}.h"\n\n#include <string.h>',
        *map(_boxed, entries),
        '#ifdef __cplusplus\nextern "C"\n#endif\n'
        '#ifdef _WIN32\n__declspec(dllexport)\n#else\n__attribute__((visibility("default")))\n#endif\n'
        f"const opscript_operator {TABLE_SYMBOL}[] = {{\n"
        + "".join(map(table_row, entries))
        + "    {NULL, NULL, NULL, false},\n};\n",
    ]
    return {f"{namespace}.h": text, f"{namespace}_glue.c": "\n\n".join(glue)}


def header(
    comment: str, namespace: str, entries: Sequence[Entry], included: Sequence[str], declarations: Sequence[str]
) -> str:
    guard = f"OPSCRIPT_OPERATORS_{namespace}_H"
    parts = [
        comment,
        f"#ifndef {guard}\n#define {guard}",
        *map(_included, ["runtime.h", *included]),
        *_structs(entries),
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        *declarations,
        "#ifdef __cplusplus\n}\n#endif",
        "#endif\n",
    ]
    return "\n\n".join(parts)


def _included(filename: str) -> str:
    return resources.files(__package__).joinpath(filename).read_text("utf-8").strip()


def check_symbols(entries: Sequence[Entry]) -> None:
    symbols = [(symbol, entry) for entry in entries for symbol in {entry.c_name, *entry.c_kernels.values()}]
    symbols += [(f"{entry.c_name}_result", entry) for entry in entries if len(entry.schema.returns) > 1]
    for symbol, ((_, first), *others) in grouped(sorted(symbols, key=lambda pair: pair[0]), lambda p: p[0]).items():
        if others:
            second = others[0][1]
            message = f"{first.schema.full_name} and {second.schema.full_name} both need the C name {symbol}"
            raise SchemaError(message, second.span)
        is_taken = symbol != c_name(symbol) or symbol in ("arguments", "results", "result", "status", "first")
        if symbol in first.c_kernels.values() and symbol != first.c_name and is_taken:
            raise SchemaError(f"a C kernel cannot be called {symbol}", first.span, f"call it {first.c_name}")


def _names(wanted: Iterable[str]) -> list[str]:
    names: list[str] = []
    for name in wanted:
        names.append(c_name(name, names))
    return names


def type_of(entry: Entry, item: Argument) -> CType:
    if (found := c_type(item.type)) is None:
        role = f"take the argument '{item.name}' of" if item in entry.schema.arguments else "return"
        message = f"the C kernel of {entry.schema.full_name} cannot {role} type {item.declared.spelling}"
        known = ", ".join(map(str, ATOMS))
        raise SchemaError(message, entry.span, f"C has {known}, and lists, tuples and optionals of them")
    if writes_container(item):
        raise SchemaError(f"a C kernel can write only to tensors, not to {item.declared.spelling}", entry.span)
    return found


def _structs(entries: Sequence[Entry]) -> list[str]:
    """Each has a guard of its own, since the headers of two namespaces may both need it."""
    items = ((entry, item) for entry in entries for item in (*entry.schema.arguments, *entry.schema.returns))
    return [
        f"#ifndef OPSCRIPT_HAS_{name}\n#define OPSCRIPT_HAS_{name}\ntypedef struct {{ {members} }} {name};\n#endif"
        for name, members in dict.fromkeys(struct for pair in items for struct in type_of(*pair).structs)
    ]


def fields(entry: Entry) -> list[tuple[str, str]]:
    """The type and the name of each field of the result."""
    names = _names(item.name or f"item{index}" for index, item in enumerate(entry.schema.returns))
    return [(type_of(entry, item).spelling, name) for item, name in zip(entry.schema.returns, names)]


def _result_type(entry: Entry) -> str:
    returns = entry.schema.returns
    return f"{entry.c_name}_result " if len(returns) > 1 else type_of(entry, returns[0]).spelling


def parameter_names(entry: Entry) -> tuple[list[str], str]:
    """Of the arguments, and of the result."""
    *names, result = _names([*(argument.name for argument in entry.schema.arguments), "result"])
    return names, result


def parameters(entry: Entry, after_call: Sequence[str] = ()) -> list[str]:
    names, result = parameter_names(entry)
    arguments = [type_of(entry, argument).spelling + name for argument, name in zip(entry.schema.arguments, names)]
    results = [f"{_result_type(entry)}*{result}"] if entry.schema.returns else []
    return ["opscript_call *call", *after_call, *arguments, *results]


def declaration(entry: Entry, after_call: Sequence[str] = ()) -> str:
    schema = entry.schema
    lines = [_comment(line) for line in (*entry.doc.splitlines(), str(schema))]
    if len(schema.returns) > 1:
        members = [f"    {spelling}{name};" for spelling, name in fields(entry)]
        lines = ["typedef struct {", *members, f"}} {entry.c_name}_result;", "", *lines]
    for symbol, served in grouped(entry.c_kernels, entry.c_kernels.__getitem__).items():
        if list(entry.c_kernels) != [None]:
            lines.append(f"// For {', '.join(dtype or 'any other dtype' for dtype in served)}.")
        lines.append(
            _call(f"{'OPSCRIPT_KERNEL ' * (symbol != entry.c_name)}int {symbol}(", parameters(entry, after_call), ");")
        )
    return "\n".join(lines)


def _boxed(entry: Entry) -> str:
    """Two functions: one unboxes the arguments and picks the kernel, and the other stops C++ exceptions."""
    schema, values = entry.schema, []
    for index, argument in enumerate(schema.arguments):
        kind = type_of(entry, argument)
        values.append(f"({kind.spelling})" if kind.is_pointer else f"*({kind.spelling}*)")
        values[-1] += f"arguments[{index}]"
    used = {"arguments": schema.arguments, "results": schema.returns}
    before, after = [f"(void){name};" for name, items in used.items() if not items], []
    if len(schema.returns) > 1:
        before += [f"{_result_type(entry)}result;", "memset(&result, 0, sizeof result);"]
        after = [f"*({type_}*)results[{at}] = result.{name};" for at, (type_, name) in enumerate(fields(entry))]
        result = ["&result"]
    else:
        result = [f"({_result_type(entry)}*)results[0]"] if schema.returns else []
    body = [*before, "int status;", *_dispatch(entry, values, ["call", *values, *result]), *after, "return status;"]
    boxed = "(opscript_call *call, void *const *arguments, void *const *results)"
    return (
        f"static int unboxing_{entry.c_name}{boxed} {{\n"
        + "".join(f"    {line}\n" for statement in body for line in statement.split("\n"))
        + f"}}\n\nstatic int boxed_{entry.c_name}{boxed} {{\n"
        f"    return opscript_run(unboxing_{entry.c_name}, call, arguments, results);\n}}"
    )


def _dispatch(entry: Entry, values: Sequence[str], passed: Sequence[str]) -> list[str]:
    """Statements that call the kernel for the dtype of the first tensor, and set `status`."""
    calls = {dtype: _call(f"status = {symbol}(", passed, ");") for dtype, symbol in entry.c_kernels.items()}
    known = [dtype for dtype in calls if dtype]
    if not known:
        return [calls[None]]
    lines = ["const DLTensor *first = NULL;"]
    for argument, value in zip(entry.schema.arguments, values):
        kind = type_of(entry, argument)
        if types.without(argument.type, types.NONE) == types.TENSOR:
            lines.append(f"if (!first) first = {value};")
        elif kind.word in ("tensors", "optional_tensors"):
            items = f"({value})->" if kind.is_pointer else f"({value})."
            present = f"{value} && " * kind.is_pointer
            lines.append(f"for (int64_t i = 0; !first && {present}i < {items}size; i++) first = {items}items[i];")
    for position, dtype in enumerate(known):
        code, bits = DLPACK_DTYPES[dtype]
        lines.append(f"{'else ' * bool(position)}if (first && opscript_is(first, {code}, {bits}))  // {dtype}")
        lines.append(f"    {calls[dtype]}")
    refusal = string(f"there is no kernel for this dtype, only for {', '.join(known)}")
    return [*lines, "else", "    " + calls.get(None, f"status = opscript_fail(call, {refusal});")]


def table_row(entry: Entry) -> str:
    rule = string(entry.kernels["Meta"]) if "Meta" in entry.kernels else "NULL"
    return f"    {{{string(str(entry.schema))}, boxed_{entry.c_name}, {rule}, {str(entry.is_method).lower()}}},\n"


def _call(head: str, items: Sequence[str], tail: str) -> str:
    line = f"{head}{', '.join(items)}{tail}"
    return line if len(line) <= 112 else f"{head}\n    " + ",\n    ".join(items) + tail


def string(text: str) -> str:
    # `??` would start a trigraph.
    return '"' + re.sub(rb'[^ -~]|["\\]|(?<=\?)\?', lambda found: b"\\%03o" % found[0][0], text.encode()).decode() + '"'


def _comment(text: str) -> str:
    # A comment that ended in a backslash would swallow the next line.
    return "// " + re.sub(r"(\\|\?\?/)\s*$", r"\1.", "".join(c if c.isprintable() else " " for c in text))
