"""The quick readers of types and defaults agree with the grammar."""

import itertools
import re

from opscript.ops.core import registry
from opscript.schema import grammar, parser, usual
from opscript.schema.builder import Mistake


def outcome(read, *arguments):
    try:
        return read(*arguments)
    except Mistake:
        return None


def built_in_schemas():
    names = [f"{space}::{name}" for space in registry.BUILTIN_NAMESPACES for name in registry.names_in(space)]
    return {operator.text for name in names for operator in registry.get_overloads(name).operators}


def words_of_built_in_schemas():
    texts = built_in_schemas()
    return {word for text in texts for word in re.split(r"(?<!-)(?<!->) (?!->)|=", text.partition("(")[2])}


def test_schemas_in_pieces_are_those_of_the_grammar():
    arguments = ["", "...", "int a, ...", "int a=1, ...", "..., int a", "*, ...", "(int, int) a=(1, 2)", "int a b"]
    arguments += ['str a=", (", Set(t) b', "int #c\n a", "(int a, int b) c", "int[] a=[1, .5]", "(int, int a"]
    returns = [
        "()",
        "(t, ...)",
        "((t, ...))",
        "Dict(k, v)",
        "Dict(k, v), int",
        "(int)(a!)",
        "((int, t) a, t)",
        "(t, (t))",
    ]
    texts = {f"a::b({given}) -> {results}" for given in arguments for results in returns} | built_in_schemas()
    assembled = {text: schema for text in texts if (schema := parser._assemble(text))}
    for text, schema in assembled.items():
        assert (schema, str(schema)) == (expected := grammar.parse(text, "schema"), str(expected))
    assert len(built_in_schemas() - assembled.keys()) < 10  # each of these costs its user the time to load lark


def test_they_agree_with_the_grammar():
    heads = [
        "Tensor",
        "int",
        "t",
        "Float",
        "Dict",
        "Class",
        "double",
        "None",
        "1",
        "-1.5e-3",
        "-x",
        "'a'",
        '-"a"',
        r'''"\"'\\"''',
        r"""'"\'\\'""",
        *(
            "(int)",
            "(t, ...)",
            "(...)",
            "()",
            "(int,)",
            "(int a)",
            "(t, (u, Tensor(a!)))",
            "(int",
            "((int)",
            "(t, ..., u)",
        ),
        *("Dict(k, v)", "Dict(k)", "Union(int, ...)", "Set(Set(t?)[])", "Set()", "Sets(t)", '" \\n"'),
        "",
        "[",
    ]
    tails = ["", "?", "[]", "[2]", "(a)", "(a!)", "(a -> *)", "(*)", "!", " ", ",2]", ".", "e3", "]"]
    made = map("".join, itertools.product(heads, tails, tails))
    counts = {"type": 0, "literal": 0}
    for text in {*made, *(word.rstrip(",") for word in words_of_built_in_schemas())}:
        if declared := outcome(usual.read_type, text):
            counts["type"] += 1
            expected = grammar.parse(text, "type")
            assert (declared, declared.spelling, declared.size) == (expected, expected.spelling, expected.size)
            assert declared.alias_info == expected.alias_info
        if literal := outcome(usual.read_literal, text):
            counts["literal"] += 1
            assert repr(literal[:2]) == repr(grammar.parse(text, "literal")[:2])
    assert min(counts.values()) > 100
