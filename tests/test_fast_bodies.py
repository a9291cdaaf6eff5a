"""A composite's second body, in NumPy, gives what its steps give: values, dtypes, layouts, views and writes."""

import numpy as np
import pytest
from fast_bodies import CASES, bodies, operands

from opscript.ops.core.registry import get_overloads, names_in


def arrays_in(value):
    return [each for item in value for each in arrays_in(item)] if isinstance(value, list | tuple) else [value]


def outcome(name, arguments, order, which):
    values = operands(arguments, order)
    given = [each for each in arrays_in(values) if isinstance(each, np.ndarray)]
    try:
        results = [np.asarray(each) for each in arrays_in(bodies(name, values)[which](*values)) if each is not None]
    except RuntimeError as error:
        assert order == "F", error
        return type(error), []
    facts = [(a.dtype, a.shape, a.squeeze().strides, [np.may_share_memory(a, b) for b in given]) for a in results]
    return facts, given if name == "empty_like" else [*results, *given]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("name", "arguments"), CASES)
def test_both_bodies_agree(name, arguments, order):
    (fast_facts, fast_arrays), (plain_facts, plain_arrays) = (outcome(name, arguments, order, at) for at in (1, 2))
    assert fast_facts == plain_facts
    for fast, plain in zip(fast_arrays, plain_arrays, strict=True):
        np.testing.assert_allclose(fast.astype(complex), plain.astype(complex), rtol=1e-5, atol=1e-5)


def test_the_calls_are_those_of_the_operators_with_two_bodies():
    names = [f"{namespace}::{name}" for namespace in ("aten", "tensor") for name in names_in(namespace)]
    operators = [operator for name in names for operator in get_overloads(name).operators]
    doubled = {each.full_name for each in operators if each.has_fast_body and "requires_grad" not in each.full_name}
    assert {bodies(name, operands(arguments))[0].full_name for name, arguments in CASES} == doubled
