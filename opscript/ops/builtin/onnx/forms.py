"""How an ONNX operator is declared, and which of its forms a node means.

A node's inputs are the positional arguments and its attributes the keyword-only ones. A `Tensor[]`
called `inputs` stands for any number of inputs. The default overload is the newest form;
`.until12` is the one that held up to opset 12, and `.full` also computes the optional outputs.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Collection

from opscript.ops.core.declare import Body, composite
from opscript.ops.core.operator import Effect, Operator
from opscript.ops.core.registry import find_overloads
from opscript.schema import parse_schema

_PREFIXES = {"": "", "com.microsoft": "microsoft_"}  # of the names in each domain
# (operator, attribute) -> the values that it may have
_CHOICES: dict[tuple[str, str], Collection[object]] = {}


def onnx_op(
    *schemas: str,
    effects: Effect = Effect.ALIASES,
    shape: Callable[..., object] | None = None,
    **choices: Collection[object],
) -> Callable[[Body], Body]:
    """Declare a composite in the `onnx` namespace. Other keywords list the values that an attribute may have."""

    def declare(body: Body) -> Body:
        for text in schemas:
            name = re.split(r"[.(]", text)[0]
            _CHOICES.update({(name, attribute): values for attribute, values in choices.items()})
            composite(f"onnx::{text}", effects=effects, shape=shape)(_checking(body, name, text) if choices else body)
        return body

    return declare


def _checking(body: Callable[..., object], name: str, text: str) -> Callable[..., object]:
    @functools.cache
    def attributes() -> list[str]:
        return [argument.name for argument in parse_schema(text).arguments]

    @functools.wraps(body)
    def checked(*arguments: object) -> object:
        for attribute, value in zip(attributes(), arguments):
            check_choice(name, attribute, value)
        return body(*arguments)

    return checked


def check_choice(name: str, attribute: str, value: object) -> None:
    if (allowed := _CHOICES.get((name, attribute))) is not None:
        for each in value if isinstance(value, list) else [value]:
            if each is not None and each not in allowed:
                listed = ", ".join(map(str, allowed))
                raise NotImplementedError(f"{name} does not support {attribute}={each!r}, only {listed}")


@functools.lru_cache(maxsize=1024)
def find_form(domain: str, name: str, opset: int, outputs: int) -> Operator | None:
    """The overload that holds at an opset: the cheapest that has so many outputs, else the fullest."""
    overloads = find_overloads(f"onnx::{_PREFIXES[domain]}{name}") if domain in _PREFIXES and name.isalnum() else None
    if overloads is None:
        return None
    last = min(until for until in map(_last_opset, overloads.operators) if until >= opset)
    forms = sorted((each for each in overloads.operators if _last_opset(each) == last), key=_output_count)
    return next((form for form in forms if _output_count(form) >= outputs), forms[-1])


def find_dequantized_form(operator: Operator) -> Operator | None:
    """The form of a product that takes, in place of each of its two factors, the arguments of a DequantizeLinear."""
    overloads = find_overloads(operator.name.replace("::", "::dequantized_"))
    return overloads.operators[0] if overloads else None


def _last_opset(operator: Operator) -> float:
    found = re.match(r"until(\d+)", operator.overload_name)
    return int(found[1]) if found else math.inf


def _output_count(operator: Operator) -> int:
    return len(operator.schema.returns)
