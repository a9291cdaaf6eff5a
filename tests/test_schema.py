"""Schema strings: reading, printing, errors, limits, and matching calls against them."""

import math

import numpy as np
import pytest
from fuzzing import mutations

from opscript import SchemaError, parse_schema, parse_type
from opscript.schema import Conversion, NoMatch, match

SCHEMAS = [
    "demo::ping() -> ()",
    "demo::bounds.dim(Tensor x, int dim=-1, *, bool keep=False) -> (Tensor low, Tensor high)",
    "demo::scale_(Tensor(a!) self, Scalar k=1.5) -> Tensor(a!)",
    "demo::pieces(Tensor(a -> *) self, SymInt[2] size=3) -> Tensor(a)[]",
    "demo::either(Tensor(a|b) x, Tensor! y, DeviceIndex at) -> Tensor?[]?",
    'demo::odd(int[] a=[1, 1], Device d="cpu", complex z=2j, str s="café\\n", float f=-0.0, int h=0x10) -> str',
    'demo::more(float a=inf, float b=-inf, str[] c=["x"], int[]? d=[], int[1] dim=[-2, -1], Dimname? n=None) -> ()',
    "demo::options(ScalarType t=long, MemoryFormat m=contiguous_format, Layout l=strided, int r=Mean) -> ()",
    "demo::nested(Dict(str, (int a, float b)[]) table, Union(int, str)? u=None, (int, int) p=(1, 2)) -> ((Tensor))",
    "demo::shaped(Float(2, n, *) x, Long(2*n + 1, floordiv(n, 2), min(n, m)) y, Bool(...) z) -> (t, ...)",
    'demo::open(Class("odd\\u0000 name") in, some.Class class, Callable(t, r) f, ...) -> ...',
]


@pytest.mark.parametrize("text", SCHEMAS)
def test_a_schema_prints_as_it_was_written(text):
    schema = parse_schema(text)
    assert parse_schema(str(schema)) == schema
    assert parse_schema(f"\n {text.replace(', ', ' ,  ')}  # a comment") == schema
    assert str(schema) == text or "Float" in text


def test_the_parts_of_a_schema():
    schema = parse_schema(SCHEMAS[1])
    assert (schema.name, schema.overload_name, schema.fields) == ("demo::bounds", "dim", ("low", "high"))
    parts = [(a.name, str(a.type), a.default_value, a.kwarg_only) for a in schema.arguments]
    assert parts == [("x", "Tensor", None, False), ("dim", "int", -1, False), ("keep", "bool", False, True)]
    assert [bool(a.alias_info and a.alias_info.is_write) for a in parse_schema(SCHEMAS[4]).arguments] == [0, 1, 0]


def test_defaults_have_the_values_that_kernels_get():
    def defaults(index):
        return [argument.default_value for argument in parse_schema(SCHEMAS[index]).arguments]

    assert defaults(3)[1] == [3, 3]
    assert defaults(5) == [[1, 1], "cpu", 2j, "café\n", 0, 16] and math.copysign(1, defaults(5)[4]) == -1
    assert defaults(6) == [math.inf, -math.inf, ["x"], [], [-2, -1], None]
    assert defaults(7) == [np.dtype("int64"), "contiguous_format", "strided", 1]


@pytest.mark.parametrize(
    ("returns", "result"),
    [("()", "NoneType"), ("(Tensor only)", "Tensor"), ("((int))", "(int)"), ("(int a, int)", "(int, int)")],
)
def test_a_result_is_named_only_if_every_return_is(returns, result):
    assert str(match([parse_schema(f"a::f() -> {returns}")], []).result) == result


@pytest.mark.parametrize(
    ("text", "culprit", "words"),
    [
        ("a::f(double x) -> ()", "double", "write float"),
        ("a::f(Tensr x) -> ()", "Tensr", "did you mean 'Tensor'"),
        ("a::f(int x=1.5) -> ()", "1.5", "not a value of type int"),
        ("a::f(int x=None) -> ()", "None", "int? to allow None"),
        ("a::f(int x=99999999999999999999) -> ()", "999", "64 bits"),
        ("a::f(int x=1, int y) -> ()", "y)", "has no default"),
        ("a::f(*, int x, *, int y) -> ()", "*, int y", "only one"),
        ("a::f() -> (int v, int v)", "v)", "used twice"),
        ("a::f(List[int] x) -> ()", "List", "write int[]"),
        ("a::f(x: Tensor) -> ()", ": T", "write Tensor x"),
        ("a::f(int x) -> int, int", ", int", "parentheses"),
        ("a::f(int x)", "", "'->'"),
    ],
)
def test_an_error_says_where_and_what_to_do(text, culprit, words):
    with pytest.raises(SchemaError) as caught:
        parse_schema(text)
    assert text[caught.value.span.column :].startswith(culprit)
    assert words in str(caught.value)


LIMITS = {
    "tuples": (100, lambda n: f"a::f({'(' * n}int{')' * n} x) -> ()"),
    "dicts": (100, lambda n: f"a::f({'Dict(str, ' * n}int{')' * n} x) -> ()"),
    "lists": (100, lambda n: f"a::f(int{'[]' * n} x) -> ()"),
    "optional lists": (100, lambda n: f"a::f(int{'?[]' * n} x) -> ()"),
    "arguments": (4096, lambda n: f"a::f({', '.join(f'int a{i}' for i in range(n))}) -> ()"),
    "returns": (4096, lambda n: f"a::f() -> ({', '.join(['int'] * n)})"),
    "list size": (65_536, lambda n: f"a::f(int[{n}] x) -> ()"),
    "length": (1 << 20, lambda n: "a::f() -> ()".ljust(n)),
}


@pytest.mark.parametrize(("limit", "make"), LIMITS.values(), ids=LIMITS)
def test_just_under_and_just_over_each_limit(limit, make):
    schema = parse_schema(make(limit))
    assert parse_schema(str(schema)) == schema
    assert all(parse_type(str(a.type)) == a.type for a in schema.arguments[:1])
    with pytest.raises(SchemaError, match="limit"):
        parse_schema(make(limit + 1))


def test_damaged_schemas_raise_only_our_error():
    accepted = 0
    for text in mutations(SCHEMAS, 1500):
        try:
            schema = parse_schema(text)
        except SchemaError as error:
            assert error.span is not None and str(error)
        else:
            accepted += 1
            assert parse_schema(str(schema)) == schema, text
    assert accepted > 50


OVERLOADS = [
    parse_schema(f"a::f.{text}")
    for text in (
        "real(Tensor self, float k) -> float",
        "whole(Tensor self, int k) -> int",
        "shape(Tensor self, int[] size, *, bool keepdim=False) -> str",
    )
]


def call(schemas, *positional, **keywords):
    return match(schemas, list(map(parse_type, positional)), [(k, parse_type(v)) for k, v in keywords.items()])


@pytest.mark.parametrize(
    ("positional", "keywords", "overload", "conversions"),
    [
        (["Tensor", "int"], {}, "whole", "NONE NONE"),  # an exact match beats an earlier one that converts
        (["Float(2)", "bool"], {}, "real", "NONE NONE"),
        (["Tensor", "(int, int)"], {}, "shape", "NONE TO_LIST DEFAULT"),
        (["Tensor", "int", "int"], {}, "shape", "NONE GATHER DEFAULT"),
        (["Tensor", "Tensor"], {}, "real", "NONE ITEM"),
        ([], {"size": "int[]", "input": "Tensor", "keepdims": "bool"}, "shape", "NONE NONE NONE"),
    ],
)
def test_matching(positional, keywords, overload, conversions):
    found = call(OVERLOADS, *positional, **keywords)
    assert found.schema.overload_name == overload
    assert [source.conversion for source in found.sources] == [Conversion[name] for name in conversions.split()]


def test_type_variables_are_bound_by_the_arguments():
    schemas = [parse_schema("a::get(Dict(k, v) table, k key) -> v?")]
    assert str(call(schemas, "Dict(str, (int a, int b))", "str").result) == "(int a, int b)?"
    with pytest.raises(NoMatch, match="'key' must be str, not int"):
        call(schemas, "Dict(str, int)", "int")


def test_a_list_that_is_written_to_is_never_converted():
    with pytest.raises(NoMatch):
        call([parse_schema("a::grow(int[](a!) items) -> ()")], "(int, int)")


def test_a_failed_match_explains_every_overload():
    with pytest.raises(NoMatch) as caught:
        call(OVERLOADS, "Tensor", "int[]", keepdin="bool")
    assert "did you mean 'keepdim'" in str(caught.value).splitlines()[0]
    assert all(str(schema) in str(caught.value) for schema in OVERLOADS)
