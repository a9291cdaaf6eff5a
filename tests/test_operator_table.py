"""What must hold of every built-in operator's declaration."""

import collections
import subprocess
import sys
from pathlib import Path

import pytest

from opscript.ops.core.registry import BUILTIN_NAMESPACES, aten, get_overloads, names_in
from opscript.schema import NoMatch, parse_schema
from opscript.types import STR, TENSOR

ROOT = Path(__file__).parent.parent


def run(*arguments):
    """In a process of its own, where nothing is loaded yet and no test has defined an operator."""
    return subprocess.run([sys.executable, *arguments], capture_output=True, encoding="utf-8", check=True).stdout


@pytest.fixture(scope="module")
def declarations():
    """The full name of each overload, and the module that was being imported when it was declared."""
    script = """
import inspect, traceback
from opscript.ops.core import registry

def put(self, operator, put=registry.Overloads.put):
    stack = traceback.walk_stack(inspect.currentframe())
    modules = [frame.f_globals for frame, _ in stack if frame.f_code.co_name == "<module>"]
    home = next((module for module in modules if "__path__" in module), modules[0])  # a package that loads as one
    print(f"{self.name}.{operator.overload_name}", home["__name__"].replace(".primitives.", ".builtin.aten."))
    put(self, operator)

registry.Overloads.put = put
for namespace in registry.BUILTIN_NAMESPACES:
    registry.names_in(namespace)
"""
    found = [line.split() for line in run("-c", script).splitlines()]
    assert len(found) > 1000
    return found


def test_all_overloads_of_a_name_are_declared_in_one_module(declarations):
    # Families load on first use, and the search stops at the first that has the name.
    homes = collections.defaultdict(set)
    for name, module in declarations:
        homes[name.partition(".")[0]].add(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


def test_no_overload_is_declared_twice(declarations):
    counts = collections.Counter(name for name, _ in declarations)
    assert [name for name, count in counts.items() if count > 1] == []


@pytest.mark.parametrize("namespace", BUILTIN_NAMESPACES)
def test_every_schema_parses_and_prints_back(namespace):
    for name in names_in(namespace):
        for operator in get_overloads(f"{namespace}::{name}").operators:
            assert parse_schema(str(operator.schema)) == operator.schema


def test_declaring_parses_no_schema():
    script = """
from opscript.ops.core.registry import get_overloads, names_in
operators = [each for name in names_in("aten") for each in get_overloads(f"aten::{name}").operators]
print(sum("schema" in vars(each) or "arguments" in vars(each.pointwise or each) for each in operators))
"""
    assert run("-c", script) == "0\n"


def test_the_index_is_current():
    run("-m", "opscript.codegen.operator_index", "--check")


def test_the_list_in_the_manual_is_current():
    expected = run("-m", "opscript.codegen.operator_list")
    renew = "python -m opscript.codegen.operator_list > docs/operator-list.md"
    assert (ROOT / "docs/operator-list.md").read_text("utf-8") == expected, f"renew it with: {renew}"


def test_derived_variants_have_the_schemas_that_torch_gives_them():
    texts = {str(each.schema) for name in ("add", "add_", "__iand__", "pow_") for each in getattr(aten, name).operators}
    assert texts >= {
        "aten::add.Scalar(Tensor self, Scalar other, Scalar alpha=1) -> Tensor",
        "aten::add_.Tensor(Tensor(a!) self, Tensor other, *, Scalar alpha=1) -> Tensor(a!)",
        "aten::pow_.Scalar(Tensor(a!) self, Scalar exponent) -> Tensor(a!)",
        "aten::__iand__.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)",
    }


def test_a_failed_match_lists_out_forms_only_if_out_was_given():
    with pytest.raises(NoMatch) as without:
        aten.add.match([TENSOR, STR])
    with pytest.raises(NoMatch) as with_out:
        aten.add.match([TENSOR, STR], [("out", TENSOR)])
    assert " out)" not in str(without.value)
    assert " out)" in str(with_out.value)
