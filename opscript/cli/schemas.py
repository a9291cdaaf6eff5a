"""The commands about operators: `schema` and `gen`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from opscript.errors import SchemaError, did_you_mean

if TYPE_CHECKING:
    from opscript.ops.core.overloads import Overloads
    from opscript.schema import Argument, FunctionSchema


@click.command()
@click.argument("subjects", metavar="SCHEMA|LISTING|OPERATOR...", nargs=-1, required=True)
def schema(subjects: tuple[str, ...]) -> None:
    """Explain a schema, check a listing, or look up an operator.

    \b
    Examples:
      opscript schema 'demo::bounds(Tensor x, int dim=-1) -> (Tensor low, Tensor high)'
      opscript schema ops.yaml
      opscript schema aten::max.dim torch.nn.functional.gelu
      opscript schema aten::
    """
    for subject in subjects:
        if os.path.exists(subject) and not os.path.isdir(subject):
            lines = _check_listing(subject)
        elif "(" in subject or " " in subject:
            from opscript.schema import parse_schema

            lines = _explain(parse_schema(subject))
        else:
            lines = _look_up(subject)
        click.echo("\n".join(lines))


def _check_listing(path: str) -> Iterator[str]:
    from opscript.codegen.bindings.listing import read_entries

    entries = read_entries(path)
    operators = len({entry.schema.name for entry in entries})
    yield f"{path}: {len(entries):,} schema{'s' * (len(entries) > 1)} of {operators:,} operator{'s' * (operators > 1)}"


def _explain(parsed: FunctionSchema) -> Iterator[str]:
    yield click.style(str(parsed), bold=True)
    items = (*parsed.arguments, *parsed.returns)
    name_width = max((len(item.name) for item in items), default=0)
    type_width = max((len(str(item.type)) for item in items), default=0)
    for title, listed, more in (
        ("arguments", parsed.arguments, parsed.is_vararg),
        ("returns", parsed.returns, parsed.is_varret),
    ):
        yield f"{title}:" if listed or more else f"{title}: none"
        for item in listed:
            notes = ", ".join(_notes(item, parsed, title == "returns"))
            yield f"  {item.name or '-':{name_width}}  {item.type!s:{type_width}}  {notes}".rstrip()
        yield from ["  any number more"] * more
    if len(parsed.returns) > 1:
        yield f"The result is a named tuple: {', '.join(parsed.fields)}." if parsed.fields else "The result is a tuple."


def _notes(item: Argument, parsed: FunctionSchema, returned: bool) -> Iterator[str]:
    if item.has_default:
        yield f"default {item.default_text}"
    if item.kwarg_only:
        yield "keyword-only"
    if item.declared.size:
        yield f"one value stands for {item.declared.size}"
    if item.alias_info and returned:
        sets = item.alias_info.before
        sources = [a.name for a in parsed.arguments if a.alias_info and a.alias_info.before & sets]
        yield f"shares memory with {' or '.join(sources) or 'other tensors'}"
    elif item.is_write:
        yield "written"


def _look_up(name: str) -> Iterator[str]:
    from opscript.ops.core.registry import names_in

    if name.endswith("::"):
        if not (names := names_in(name[:-2])):
            raise SchemaError(f"there is no namespace '{name[:-2]}'")
        yield from (name + short for short in names)
        return
    operators = _find(name).operators
    yield from _explain(operators[0].schema) if len(operators) == 1 else (str(each.schema) for each in operators)


def _find(name: str) -> Overloads:
    """`ns::name`, `ns.name`, or the name in torch's Python API, each with an overload or without."""
    from opscript.ops.core import naming
    from opscript.ops.core.registry import BUILTIN_NAMESPACES, get_overloads

    if name.endswith((".yaml", ".yml", ".txt")) or os.sep in name:
        raise SchemaError(f"there is no file {name}")
    path = name.removeprefix("torch.").removeprefix("opscript.").removeprefix("ops.")
    module, _, member = path.rpartition(".")
    module = "nn.functional" if module == "F" else module
    if module in naming.MODULES and "::" not in name:
        if found := naming.find_member(module, member):
            return found
        raise SchemaError(f"there is no operator {name}", help=did_you_mean(member, naming.member_names(module)))
    if "::" not in path:
        path = path.replace(".", "::", 1) if path.partition(".")[0] in BUILTIN_NAMESPACES else f"aten::{path}"
    try:
        return get_overloads(path)
    except AttributeError as error:
        raise SchemaError(str(error)) from None


@click.command()
@click.argument("listing", type=click.Path(exists=True, dir_okay=False))
@click.option(
    "--target",
    type=click.Choice(["python", "c", "torch"]),
    default=["python"],
    multiple=True,
    help="python by default. May be given several times.",
)
@click.option("--out", type=click.Path(file_okay=False), default=".", metavar="DIR", help="The folder to write to.")
@click.option("--namespace", metavar="NS", help="Put every operator in this namespace.")
@click.option("--kernels", metavar="MODULE", help="Where to find the kernels that have no dotted path.")
@click.option("--library", metavar="FILE", help="The shared library of the C kernels, as a path from --out.")
@click.option("--check", is_flag=True, help="Write nothing, and exit with 1 if the output is stale.")
def gen(
    listing: str,
    target: tuple[str, ...],
    out: str,
    namespace: str | None,
    kernels: str | None,
    library: str | None,
    check: bool,
) -> None:
    """Generate bindings for a listing of operators.

    LISTING is in the form of native_functions.yaml, or has one schema a line. The python target writes NS.py and
    NS.pyi; c writes NS.h and NS_glue.c; torch writes an NS.py for torch.library, or NS_torch.py beside python's.

    \b
    Examples:
      opscript gen ops.yaml --target python --out src
      opscript gen ops.txt --namespace demo --kernels demo_kernels
      opscript gen ops.yaml --target c --out build --check
      opscript gen ops.yaml --target c --target python --target torch --library libdemo.so --out demo
    """
    from opscript.codegen.bindings import generate

    stale = generate(listing, target, out, namespace=namespace, kernels=kernels, library=library, check=check)
    for path in stale:
        click.echo(f"{path} is stale" if check else f"wrote {path}")
    if check and stale:
        raise SystemExit(1)
