"""What the type checker is told of `aten` is what the schemas say."""

import re
import typing
from pathlib import Path

import opscript
from opscript.ops.core.operands import Aten, Gives, PerDimension, Tensor
from opscript.ops.core.registry import find_overloads
from opscript.types.dtypes import DType

SPELLINGS = {Tensor: "Tensor", list[Tensor]: "Tensor[]", bool: "bool", int: "int", float: "float"}
SPELLINGS |= {DType: "ScalarType", typing.Any: "Scalar", object: "Any"}


def returns(hint):
    if hint is PerDimension:
        return {("int",), ("int[]",)}
    (result,) = typing.get_args(hint)
    parts = typing.get_args(result) if typing.get_origin(result) is tuple or result is type(None) else [result]
    return {tuple(SPELLINGS[part] for part in parts)}


def test_each_operator_that_a_body_calls_has_its_declared_result():
    sources = (path.read_text("utf-8") for path in (Path(opscript.__file__).parent / "ops").rglob("*.py"))
    hints = typing.get_type_hints(Aten)
    called = {name for source in sources for name in re.findall(r"\baten\.(\w+)\(", source)}
    assert len(called) > 150
    for name in called | set(hints):
        operators = find_overloads(f"aten::{name}").operators
        declared = {tuple(str(result.type) for result in each.schema.returns) for each in operators}
        assert returns(hints.get(name, Gives[Tensor])) <= declared, name
