"""The command that makes a C library: `build`."""

from __future__ import annotations

import re

import click

import opscript
from opscript.cli.functions import imports_option, inputs_option, source_argument
from opscript.cli.sources import define_operators, open_function, open_functions, split_source


def _sizes(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> dict[str, int]:
    matches = [re.fullmatch(r"(\w+)=([0-9]+)", text) for text in texts]
    if not all(matches):
        raise click.BadParameter("write NAME=NUMBER, as in n=8")
    return {found[1]: int(found[2]) for found in matches if found}


@click.command()
@source_argument
@inputs_option
@click.option("--namespace", required=True, metavar="NS", help="The library is libNS.so, and its functions NS_name.")
@click.option("--out", "-o", type=click.Path(file_okay=False), default=".", help="The folder to write to.")
@click.option("--cpu", metavar="FAMILY", help="x86-64, x86-64-v2, x86-64-v3 (the default), x86-64-v4, arm64, native...")
@click.option("--typical", multiple=True, metavar="SIZE=N", callback=_sizes, help="What to tune a symbolic size for.")
@click.option("--link", multiple=True, type=click.Path(exists=True, dir_okay=False), help="A source of your C kernels.")
@click.option("--winograd", is_flag=True, help="Trade a larger library for faster 3 by 3 convolutions.")
@click.option("--static", is_flag=True, help="Write libNS.a too.")
@click.option("--cmake", is_flag=True, help="Write NSConfig.cmake too.")
@imports_option
def build(
    source: str,
    input_types: tuple[str, ...],
    namespace: str,
    out: str,
    cpu: str | None,
    typical: dict[str, int],
    link: tuple[str, ...],
    winograd: bool,
    static: bool,
    cmake: bool,
    imports: tuple[str, ...],
) -> None:
    """Make a C library, which needs no Python, of functions or of a model's methods.

    An input of =VALUE is built in. Name several functions with commas; an input of NAME:TYPE is then for that one.

    \b
    Examples:
      opscript build resnet.pt -i 'Float(n, 3, 224, 224)' --namespace resnet
      opscript build vad.jit:forward,reset_states -i 'Float(1, 512)' -i =16000 --namespace vad --cmake
      opscript build stats.py:low,high -i 'Float(n)' -i 'high:Double(n)' --namespace stats
    """
    define_operators(imports)
    path, listed = split_source(source)
    names = listed.split(",")
    inputs: dict[str, list[str | None]] = {name: [] for name in names}
    for text in input_types:
        name, colon, rest = text.partition(":")
        name, text = (name, rest) if colon and name in inputs else (names[0], text)
        inputs[name].append(None if text == "_" else text)
    written = opscript.build(
        open_functions(path, names) if len(names) > 1 else open_function(source),
        inputs if len(names) > 1 else inputs[listed],
        namespace=namespace,
        out=out,
        cpu=cpu,
        typical_sizes=typical,
        link=link,
        winograd=winograd,
        static=static,
        cmake=cmake,
    )
    click.echo("\n".join(map(str, written)))
