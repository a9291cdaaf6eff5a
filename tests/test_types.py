"""The lattice's laws, symbolic sizes against plain integers, and dtype promotion."""

import functools
import itertools
import operator
import pickle

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from opscript import parse_type, types
from opscript.types import ANY, NEVER, TensorType, TupleType, dtypes, is_subtype, join, meet, sizes

seeded = settings(
    derandomize=True, max_examples=150, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)

N, M = sizes.symbol("n"), sizes.symbol("m")
tensors = st.builds(
    TensorType,
    st.sampled_from([None, dtypes.FLOAT32, dtypes.FLOAT64]),
    st.none() | st.lists(st.sampled_from([None, 2, 3, N]), max_size=2).map(tuple),
)
leaves = st.sampled_from([ANY, NEVER, types.NONE, types.BOOL, types.INT, types.FLOAT, types.STR]) | tensors


def _containers(inner):
    filled = inner.filter(lambda type_: type_ is not NEVER)  # a tuple that holds Never has no values
    return st.one_of(
        st.lists(filled, max_size=2).map(lambda items: TupleType(tuple(items))),
        st.builds(TupleType, st.tuples(filled, filled), st.sampled_from([("a", "b"), ("b", "a")])),
        inner.map(types.list_of),
        filled.map(types.tuple_of),
        st.builds(types.dict_of, inner, inner),
        st.builds(join, inner, inner),
    )


any_type = st.recursive(leaves, _containers, max_leaves=4)


@seeded
@given(any_type)
def test_one_type(a):
    assert is_subtype(a, a) and is_subtype(NEVER, a) and is_subtype(a, ANY)
    assert join(a, a) == meet(a, a) == join(a, NEVER) == meet(a, ANY) == a
    assert parse_type(str(a)) == a
    assert pickle.loads(pickle.dumps(a)) == a
    assert is_subtype(a, types.optional(a))


@seeded
@given(any_type, any_type)
def test_two_types(a, b):
    upper, lower = join(a, b), meet(a, b)
    assert upper == join(b, a) and lower == meet(b, a)
    assert is_subtype(a, upper) and is_subtype(b, upper)
    assert is_subtype(lower, a) and is_subtype(lower, b)
    assert join(a, lower) == a and meet(a, upper) == a
    assert is_subtype(a, b) == (upper == b) == (lower == a)
    assert types.is_assignable(a, upper)


@seeded
@given(any_type, any_type, any_type)
def test_three_types(a, b, c):
    assert join(join(a, b), c) == join(a, join(b, c)) == join(a, b, c)
    assert is_subtype(meet(a, b), join(a, c))  # transitivity, through a
    assert is_subtype(join(meet(a, c), meet(b, c)), c)  # the join is below every upper bound
    assert is_subtype(c, meet(join(a, c), join(b, c)))  # and the meet above every lower one


NAMED, PLAIN = "(Tensor values, Tensor indices)", "(Tensor, Tensor)"


@pytest.mark.parametrize(
    ("sub", "sup", "holds"),
    [
        (NAMED, PLAIN, True),
        (PLAIN, NAMED, False),
        (NAMED, "(Tensor indices, Tensor values)", False),
        ("(Tensor)", "Tensor", False),
        (f"{NAMED}[]", f"{PLAIN}[]", False),
        ("(int, int)", "(int, ...)", True),
        ("Float()", "Float(...)", True),
        ("Float(...)", "Float()", False),
        ("Float(n, 3)", "Float(*, 3)", True),
        ("Float(n)", "Float(m)", False),
        ("Double(2)", "Shaped(2)", True),
        ("Tensor", "Double(...)", False),
        ("int", "float", False),
    ],
)
def test_subtyping(sub, sup, holds):
    assert is_subtype(parse_type(sub), parse_type(sup)) is holds


def test_an_int_may_stand_for_a_float_except_in_a_list():
    assert types.is_assignable(parse_type("(int, bool)"), parse_type("(float, int?)"))
    assert not types.is_assignable(parse_type("int[]"), parse_type("float[]"))
    assert not types.is_assignable(types.FLOAT, types.INT)


def test_the_type_of_a_value():
    value = ([1, None], {"a": np.ones(2)}, types.named_tuple_class(("low", "high"))(1.0, True), [])
    assert str(types.type_of(value)) == "(int?[], Dict(str, Tensor), (float low, bool high), Never[])"


_STEPS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (operator.floordiv, operator.floordiv),
    (operator.mod, operator.mod),
    (sizes.minimum, min),
    (sizes.maximum, max),
]
formulas = st.recursive(
    st.sampled_from(["n", "m", "n"]) | st.integers(-4, 6),
    lambda inner: st.tuples(st.sampled_from(_STEPS), inner, inner),
    max_leaves=6,
)


def _evaluate(formula, which, values):
    if isinstance(formula, tuple):
        return formula[0][which](*(_evaluate(side, which, values) for side in formula[1:]))
    return values.get(formula, formula)


@settings(seeded, max_examples=500)
@given(formulas)
def test_sizes_compute_what_integers_do(formula):
    for n, m in itertools.product((0, 1, 2, 7), repeat=2):
        try:
            expected = _evaluate(formula, 1, {"n": n, "m": m})
        except ZeroDivisionError:
            continue
        size = _evaluate(formula, 0, {"n": N, "m": M})
        low, high = sizes.bounds(size)
        assert sizes.substitute(size, {sizes.as_symbol(N): n, sizes.as_symbol(M): m}) == expected
        assert low <= expected <= high
        if not isinstance(size, int):
            assert parse_type(f"Float({size})").shape == (size,)


def test_sizes_simplify():
    assert (3 * N) // 3 == N and (3 * N + 2) // 3 == N and (4 * N + 1) % 2 == 1
    assert (N + M) * (N - M) == N * N - M * M and N * M // M == N
    assert sizes.minimum(N, N + 1) == N and sizes.maximum(N, 0) == N
    assert N + 1 - N == 1


_DTYPES = [dtypes.named(name) for name in dtypes.SPELLINGS if name not in ("uint16", "uint32", "uint64")]


def test_promotion_does_not_depend_on_order():
    for three in itertools.combinations(_DTYPES, 3):
        assert len({functools.reduce(dtypes.promote, order) for order in itertools.permutations(three)}) == 1


@pytest.mark.parametrize(
    ("ranked", "rank_zero", "numbers", "expected"),
    [
        ("int64 float32", "", [], "float32"),
        ("uint8 int8", "", [], "int16"),
        ("float16 bfloat16", "", [], "float32"),
        ("float32", "float64", [], "float32"),
        ("int32", "float64", [], "float64"),
        ("int8", "", [float], "float32"),
        ("bool", "", [int], "int64"),
        ("float64", "", [complex], "complex128"),
    ],
)
def test_result_type(ranked, rank_zero, numbers, expected):
    found = dtypes.result_type(map(dtypes.named, ranked.split()), map(dtypes.named, rank_zero.split()), numbers)
    assert found.name == expected


def test_many_extremes_in_one_size():
    n = sizes.symbol("n")
    total = sum(sizes.minimum(n, sizes.symbol(f"m{i}")) for i in range(40))
    assert sizes.bounds(total)[0] == 0
    for i in range(12):
        n = sizes.maximum(n // (i + 2), sizes.symbol(f"m{i}")) + 1
    assert str(n).count("max") == 12
