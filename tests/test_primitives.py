"""The primitives are a closed set, and each backend covers exactly that set."""

import pytest

from opscript.codegen.native.lower import graphs, layouts, tensors
from opscript.ops.core.registry import BUILTIN_NAMESPACES, get_overloads, names_in

assert graphs  # imported for the rules that it gathers

# Kernels, and not primitives: native code has no views of a complex tensor's parts, and lowers them as copies.
COMPLEX_PARTS = {"aten::complex", "aten::view_as_real", "aten::_conj"}


@pytest.fixture(scope="module")
def operators():
    names = [f"{namespace}::{name}" for namespace in BUILTIN_NAMESPACES for name in names_in(namespace)]
    return [operator for name in names for operator in get_overloads(name).operators]


@pytest.fixture(scope="module")
def primitives(operators):
    return [operator for operator in operators if operator.is_primitive]


def test_primitives_are_declared_in_their_own_folder(primitives):
    assert len(primitives) > 50
    assert [each.full_name for each in primitives if not each.module.startswith("opscript.ops.primitives.")] == []


def test_a_primitive_has_a_kernel_and_a_shape_rule_and_no_decomposition(primitives):
    """The kernel is how the interpreter, the Python backend and the eager API cover it."""
    assert [each.full_name for each in primitives if each.decomposition or not (each.kernel and each.shape_rule)] == []


def test_native_code_lowers_the_primitives_and_the_parts_of_complex_tensors(primitives):
    assert {each.full_name for each in primitives} | COMPLEX_PARTS == {*tensors.RULES, layouts.LAID_OUT}


def test_a_primitive_gives_a_view_or_its_argument_or_declares_a_layout(primitives):
    undeclared = {each.full_name for each in primitives if not (each.is_view or each.is_in_place or each.layout)}
    assert undeclared == {"aten::empty.memory_format", layouts.LAID_OUT}  # an argument names theirs
