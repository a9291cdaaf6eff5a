"""The C of a library that `build` makes: its header, and the glue between the header's functions and native code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opscript.codegen.bindings import c
from opscript.codegen.bindings.listing import Entry
from opscript.ops.library.c_kernels import TABLE_SYMBOL

_GUIDE = """\
// Each function returns 0, or else a status, with the reason in `call->message`. Tensor arguments are contiguous, in
// row-major order, and are written only where the schema says `!`. Results last until `opscript_call_free`.
// Any number of threads may call at once, each with its own call and, if there is one, its own state."""


class Export(NamedTuple):
    entry: Entry
    symbol: str  # of its first version


class Kernel(NamedTuple):
    """One of the user's own, which the library calls."""

    schema: str
    library: str  # the name of the file that it was loaded from


class Listing(NamedTuple):
    namespace: str
    exports: Sequence[Export]
    has_state: bool
    features: Sequence[str]  # that the processor must have
    kernels: Sequence[Kernel]
    tables: Sequence[str]  # of kernels that are linked in; with none, the kernels' libraries are opened

    def public_symbols(self) -> list[str]:
        handle = [f"{self.namespace}_state_{action}" for action in ("new", "free")] * self.has_state
        return [
            *(each.entry.c_name for each in self.exports),
            *handle,
            "opscript_call_new",
            "opscript_call_free",
            TABLE_SYMBOL,
        ]


def header(listing: Listing) -> str:
    namespace, entries = listing.namespace, [each.entry for each in listing.exports]
    c.check_symbols(entries)
    declarations = [
        "// NULL if there is no memory. Freeing a call frees every result that was made with it.\n"
        "opscript_call *opscript_call_new(void);\nvoid opscript_call_free(opscript_call *call);"
    ]
    if listing.has_state:
        declarations.append(
            "// What the model keeps from call to call, at first as it was when the library was built.\n"
            f"typedef struct {namespace}_state {namespace}_state;\n"
            f"{namespace}_state *{namespace}_state_new(void);\nvoid {namespace}_state_free({namespace}_state *state);"
        )
    declarations += [c.declaration(entry, _state_parameter(listing)) for entry in entries]
    return c.header(
        f"// The functions of `lib{namespace}`, which opscript built.\n//\n{_GUIDE}",
        namespace,
        entries,
        [],
        declarations,
    )


def _state_parameter(listing: Listing) -> list[str]:
    return [f"{listing.namespace}_state *opscript_state"] * listing.has_state


# For the features that compilers have no test for.
_HARDWARE_TESTS = {"dotprod": "(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)"}


def glue(listing: Listing, constants: str, constants_file: str) -> str:
    assembly = [".section .rodata", ".balign 64", f".globl {constants}", f".hidden {constants}", f"{constants}:"]
    assembly += [f'.incbin "{constants_file}"', ".text"]
    parts = [
        f'#include "{listing.namespace}.h"',
        "\n".join(f"#include <{name}.h>" for name in ("dlfcn", "pthread", "string", "sys/auxv")),
        f"__asm__({c.string(chr(10).join(assembly))});",
        _start(listing),
        *(_functions(listing, export) for export in listing.exports),
        f"__attribute__((weak)) const opscript_operator {TABLE_SYMBOL}[] = {{\n"
        + "".join(c.table_row(export.entry) for export in listing.exports)
        + "    {NULL, NULL, NULL, false},\n};\n",
    ]
    return "\n\n".join(parts)


def _start(listing: Listing) -> str:
    """`opscript_ready` starts the library at its first call, or says what it lacks."""
    steps = []
    for feature in listing.features:
        test = _HARDWARE_TESTS.get(feature, f'__builtin_cpu_supports("{feature}")')
        message = c.string(f"this processor has no {feature}, which the library was built for")
        steps.append(f"if (!lacking && !{test}) lacking = {message};")
    for position, kernel in enumerate(listing.kernels):
        tables = listing.tables or [f"opened({c.string(kernel.library)})"]
        steps += [f"find({table}, {c.string(kernel.schema)}, {position});" for table in tables]
        where = "is not among the sources that were linked in" if listing.tables else f"needs {kernel.library}"
        message = c.string(f"{kernel.schema.partition('(')[0]} {where}")
        steps.append(f"if (!{listing.namespace}_kernels[{position}]) lacking = {message};")
    lines = [
        "void opscript_start(void);",
        "static const char *lacking;",
        *([_kernel_lookup(listing)] if listing.kernels else []),
        "static void start(void) {\n" + "".join(f"    {step}\n" for step in [*steps, "opscript_start();"]) + "}",
        "static int opscript_ready(opscript_call *call) {\n"
        "    static pthread_once_t once = PTHREAD_ONCE_INIT;\n"
        "    if (!call) return 1;\n"
        "    pthread_once(&once, start);\n"
        '    return lacking ? opscript_fail(call, "%s", lacking) : 0;\n}',
    ]
    if listing.has_state:  # as operators, the functions share one state, as a module's methods do
        lines.append(
            f"static {listing.namespace}_state *shared;\nstatic pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;"
        )
    return "\n".join(lines)


def _kernel_lookup(listing: Listing) -> str:
    table = f"{listing.namespace}_kernels"
    lines = [f"extern const opscript_operator {name}[] __attribute__((weak));" for name in listing.tables] or [
        "static const opscript_operator *opened(const char *name) {\n"
        "    void *library = dlopen(name, RTLD_NOW);\n"
        f'    return library ? (const opscript_operator *)dlsym(library, "{TABLE_SYMBOL}") : NULL;\n}}'
    ]
    return "\n".join(
        [
            *lines,
            f"opscript_boxed {table}[{len(listing.kernels)}];",
            "static void find(const opscript_operator *row, const char *schema, int place) {\n"
            f"    for (; row && row->schema; row++)\n"
            f"        if (!strcmp(row->schema, schema)) {table}[place] = row->kernel;\n}}",
        ]
    )


def _functions(listing: Listing, export: Export) -> str:
    """The function of the header, and the boxed one that `load_library` finds."""
    entry, symbol = export
    names, result = c.parameter_names(entry)
    addresses = [
        f"(void *){'' if c.type_of(entry, item).is_pointer else '&'}{name}"
        for item, name in zip(entry.schema.arguments, names)
    ]
    fields = [f"&{result}->{name}" for _, name in c.fields(entry)] if len(entry.schema.returns) > 1 else [result]
    boxes = [
        f"(void *[]){{{', '.join([*each, 'NULL'])}}}" for each in (addresses, fields if entry.schema.returns else [])
    ]
    needs_result = f'    if (!{result}) return opscript_fail(call, "the result is NULL");\n' * bool(
        entry.schema.returns
    )
    boxed = f"    return opscript_ready(call) || {symbol}(call, arguments, results, NULL);\n"
    if listing.has_state:
        boxed = (
            "    pthread_mutex_lock(&turn);\n"
            f"    if (!shared) shared = {listing.namespace}_state_new();\n"
            f"    int status = opscript_ready(call) || {symbol}(call, arguments, results, shared);\n"
            "    pthread_mutex_unlock(&turn);\n    return status;\n"
        )
    return (
        f"int {symbol}(opscript_call *, void *const *, void *const *, void *);\n\n"
        f"int {entry.c_name}({', '.join(c.parameters(entry, _state_parameter(listing)))}) {{\n"
        f"    if (opscript_ready(call)) return 1;\n{needs_result}"
        f"    return {symbol}(call, {', '.join(boxes)}, {'opscript_state' if listing.has_state else 'NULL'});\n}}\n\n"
        f"static int boxed_{entry.c_name}(opscript_call *call, void *const *arguments, void *const *results) {{\n"
        f"{boxed}}}"
    )


def cmake(namespace: str, is_static: bool) -> str:
    """For `find_package(NS)`, which then has the target `NS::NS`."""
    kind, suffix, needs = ("STATIC", "a", "m;pthread;dl") if is_static else ("SHARED", "so", "")
    return (
        f"add_library({namespace}::{namespace} {kind} IMPORTED)\n"
        f"set_target_properties({namespace}::{namespace} PROPERTIES\n"
        f'    IMPORTED_LOCATION "${{CMAKE_CURRENT_LIST_DIR}}/lib{namespace}.{suffix}"\n'
        '    INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}"\n'
        f'    INTERFACE_LINK_LIBRARIES "{needs}")\n'
    )
