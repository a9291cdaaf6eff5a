"""The `c` target: a header with a prototype for each kernel, and the glue that boxes the kernels for opscript."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from importlib import resources

from opscript import types
from opscript.codegen.bindings.listing import Entry, grouped
from opscript.codegen.bindings.signatures import NOTICE
from opscript.errors import SchemaError
from opscript.ops.library.c_kernels import C_TYPES, TABLE_SYMBOL, c_type
from opscript.schema import Argument

# The words of C and C++, and the names that their usual headers and the prototypes themselves take.
_RESERVED = frozenset(
    """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl concept const consteval
    constexpr constinit const_cast continue decltype default delete do double dynamic_cast else enum explicit export
    extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or
    or_eq private protected public register reinterpret_cast requires restrict return short signed sizeof static
    static_assert static_cast struct switch template this thread_local throw true try typedef typeid typename typeof
    union unsigned using virtual void volatile while xor xor_eq complex imaginary errno linux unix stdin stdout stderr
    I NULL EOF BUFSIZ NAN INFINITY DLTensor DLDataType call""".split()  # noqa: SIM905
)

_GUIDE = """\
// A kernel returns 0, or `opscript_fail(...)`. Tensor arguments are contiguous, in row-major order, and may be
// written only where the schema says `!`. An argument that is None is NULL. A tensor in a result comes from
// `opscript_empty`, or is one of the arguments. Kernels may be called from several threads at once."""


def render(namespace: str, entries: Sequence[Entry]) -> dict[str, str]:
    _check_symbols(entries)
    guard = f"OPSCRIPT_OPERATORS_{namespace}_H"
    header = [
        f"// The kernels of `{namespace}`. {NOTICE}\n//\n{_GUIDE}",
        f"#ifndef {guard}\n#define {guard}",
        resources.files(__package__).joinpath("runtime.h").read_text("utf-8").strip(),
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        *map(_declaration, entries),
        "#ifdef __cplusplus\n}\n#endif",
        "#endif\n",
    ]
    glue = [
        f"// Boxes the kernels of `{namespace}`. Compile it with them. {NOTICE}",
        f'#include "{namespace}.h"\n\n#include <string.h>',
        *map(_boxed, entries),
        '#ifdef __cplusplus\nextern "C"\n#endif\n'
        '#ifdef _WIN32\n__declspec(dllexport)\n#else\n__attribute__((visibility("default")))\n#endif\n'
        f"const opscript_operator {TABLE_SYMBOL}[] = {{\n"
        + "".join(map(_table_row, entries))
        + "    {NULL, NULL, NULL, false},\n};\n",
    ]
    return {f"{namespace}.h": "\n\n".join(header), f"{namespace}_glue.c": "\n\n".join(glue)}


def _symbol(entry: Entry) -> str:
    return f"{entry.namespace}_{entry.flat_name}"


def _check_symbols(entries: Sequence[Entry]) -> None:
    symbols = [(_symbol(entry), entry) for entry in entries]
    symbols += [(f"{symbol}_result", entry) for symbol, entry in symbols if len(entry.schema.returns) > 1]
    for symbol, ((_, first), *others) in grouped(symbols, lambda pair: pair[0]).items():
        if others:
            second = others[0][1]
            message = f"{first.schema.full_name} and {second.schema.full_name} both need the C name {symbol}"
            raise SchemaError(message, second.span)


def _names(wanted: Iterable[str]) -> list[str]:
    names: dict[str, None] = {}
    for name in wanted:
        while name in names or name in _RESERVED or re.fullmatch(r"\w+_t|opscript_\w*[^_]", name):
            name += "_"
        names[name] = None
    return list(names)


def _spelling(entry: Entry, item: Argument, returned: bool = False) -> str:
    """The C type, ready for a name to follow. An optional value is passed by pointer."""
    found, optional = c_type(item.type), types.NONE in types.members(item.type)
    if found is None or (returned and optional and not found.is_pointer):
        role = "return" if returned else f"take the argument '{item.name}' of"
        known = ", ".join(map(str, C_TYPES))
        message = f"the C kernel of {entry.schema.full_name} cannot {role} type {item.declared.spelling}"
        raise SchemaError(message, entry.span, f"C has {known}; arguments and tensors may be optional")
    if item.is_write and item.type not in (types.list_of(types.TENSOR), types.TENSOR, types.optional(types.TENSOR)):
        raise SchemaError(f"a C kernel can write only to tensors, not to {item.declared.spelling}", entry.span)
    return f"const {found.spelling} *" if found.is_pointer or optional else f"{found.spelling} "


def _fields(entry: Entry) -> list[str]:
    return _names(item.name or f"item{index}" for index, item in enumerate(entry.schema.returns))


def _result_type(entry: Entry) -> str:
    returns = entry.schema.returns
    return f"{_symbol(entry)}_result " if len(returns) > 1 else _spelling(entry, returns[0], returned=True)


def _declaration(entry: Entry) -> str:
    schema = entry.schema
    lines = [_comment(line) for line in (*entry.doc.splitlines(), str(schema))]
    if len(schema.returns) > 1:
        fields = [f"    {_spelling(entry, item, True)}{name};" for item, name in zip(schema.returns, _fields(entry))]
        lines = ["typedef struct {", *fields, f"}} {_symbol(entry)}_result;", "", *lines]
    *names, result = _names([*(argument.name for argument in schema.arguments), "result"])
    parameters = ["opscript_call *call", *(_spelling(entry, a) + name for a, name in zip(schema.arguments, names))]
    parameters += [f"{_result_type(entry)}*{result}"] if schema.returns else []
    return "\n".join([*lines, _call(f"int {_symbol(entry)}(", parameters, ");")])


def _boxed(entry: Entry) -> str:
    schema, passed = entry.schema, ["call"]
    for index, argument in enumerate(schema.arguments):
        spelling = _spelling(entry, argument)
        passed.append(f"({spelling})arguments[{index}]" if "*" in spelling else f"*({spelling}*)arguments[{index}]")
    body = [
        f"    (void){name};"
        for name, items in (("arguments", schema.arguments), ("results", schema.returns))
        if not items
    ]
    if len(schema.returns) > 1:
        body.append(f"    {_result_type(entry)}result;\n    memset(&result, 0, sizeof result);")
        body.append(_call(f"    int status = {_symbol(entry)}(", [*passed, "&result"], ");"))
        for index, (item, field) in enumerate(zip(schema.returns, _fields(entry))):
            body.append(f"    *({_spelling(entry, item, True)}*)results[{index}] = result.{field};")
        body.append("    return status;")
    else:
        passed += [f"({_result_type(entry)}*)results[0]"] if schema.returns else []
        body.append(_call(f"    return {_symbol(entry)}(", passed, ");"))
    head = f"static int boxed_{_symbol(entry)}(opscript_call *call, void *const *arguments, void *const *results) {{"
    return "\n".join([head, *body, "}"])


def _table_row(entry: Entry) -> str:
    rule = _string(entry.kernels["Meta"]) if "Meta" in entry.kernels else "NULL"
    return f"    {{{_string(str(entry.schema))}, boxed_{_symbol(entry)}, {rule}, {str(entry.is_method).lower()}}},\n"


def _call(head: str, items: Sequence[str], tail: str) -> str:
    line, indent = f"{head}{', '.join(items)}{tail}", " " * (len(head) - len(head.lstrip()) + 4)
    return line if len(line) <= 120 else f"{head}\n{indent}" + f",\n{indent}".join(items) + tail


def _string(text: str) -> str:
    # `??` would start a trigraph.
    return '"' + re.sub(rb'[^ -~]|["\\]|(?<=\?)\?', lambda found: b"\\%03o" % found[0][0], text.encode()).decode() + '"'


def _comment(text: str) -> str:
    # A comment that ended in a backslash would swallow the next line.
    return "// " + re.sub(r"(\\|\?\?/)\s*$", r"\1.", "".join(c if c.isprintable() else " " for c in text))
