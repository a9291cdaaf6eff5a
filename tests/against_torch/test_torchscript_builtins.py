"""Each overload that TorchScript registers on numbers, strings, lists and dicts, held against TorchScript itself."""

import cmath
import copy
import io
import itertools
import random

import numpy as np
import pytest
import torch

import opscript

pytestmark = pytest.mark.filterwarnings("ignore")

# They draw random numbers, act on the process, or belong to autograd or to graphs that are never saved.
LEFT_OUT = """Generator _get_cpu_capability _get_tracing_state _size_if_not_equal dist_backward get_autocast_dtype hash
is_grad_enabled manual_seed save set_grad_enabled warn __derive_index"""
SAMPLES = {
    "int": [0, 1, -1, 2, 3, -7, 10, 97],
    "float": [0.0, -0.0, 0.5, 1.0, -2.5, 3.5, 1e-7, 800.0, float("inf"), float("nan")],
    "complex": [0j, 1 + 2j, -2.5 + 0j, -0.5j],
    "bool": [False, True],
    "str": ["", "a", "b", " ", "Ab cab\tab ", "ab,b\nC1\r\n", "12", "-3.5", "AB C", "_x1"],
}
SAMPLES["number"] = [0, 2, -3, 0.5, -2.5]
CALLS = 40
SCALAR_TOLERANCE = 1e-6  # torch computes its overloads for Scalars in float32


def spelled(type_, variable):
    match type_.kind():
        case "VarType":
            return variable
        case "ListType" | "OptionalType" | "DictType" | "TupleType":
            parts = [spelled(part, variable) for part in type_.containedTypes()]
            return None if None in parts else (type_.kind().removesuffix("Type"), *parts)
    return str(type_) if str(type_) in SAMPLES else None


def annotation(type_):
    return type_ if isinstance(type_, str) else f"{type_[0]}[{', '.join(map(annotation, type_[1:]))}]"


def sample(type_, rng):
    def several(item):
        return [sample(item, rng) for _ in range(rng.choice([0, 1, 3, 4]))]

    def is_ordered(value):
        return value == value  # NaN has no place in a sorted list, and none as a key

    match type_:
        case "List", item:
            return list(filter(is_ordered, several(item)))
        case "Dict", key, item:
            return {each: sample(item, rng) for each in several(key) if is_ordered(each)}
        case "Optional", item:
            return rng.choice([None, sample(item, rng)])
        case "Tuple", *items:
            return tuple(next(filter(is_ordered, (sample(item, rng) for _ in itertools.count()))) for item in items)
    return rng.choice(SAMPLES[type_])


def overloads():
    found = {}
    for schema in torch._C._jit_get_all_schemas():
        namespace, name = schema.name.split("::")
        is_builtin = namespace == "aten" or name in ("abs", "min", "max", "rangelist", "StringIndex")
        if not is_builtin or name in LEFT_OUT.split() or "..." in str(schema):
            continue
        if torch._C._dispatch_has_kernel(f"{schema.name}.{schema.overload_name}".rstrip(".")):
            continue
        types = [spelled(argument.type, "int") for argument in schema.arguments if not argument.kwarg_only]
        required = sum(not argument.has_default_value() for argument in schema.arguments)
        for count in {required, len(types)}:
            if None not in types[:count]:
                found.setdefault(schema.name, {})[tuple(types[:count])] = len(schema.returns)
    return found


def is_defined(name, arguments):
    """Elsewhere torch dies, never ends, overflows, or gives what C leaves open."""
    match name.partition("::")[2], arguments:
        case (("remainder" | "floordiv" | "divmod" | "__round_to_zero_floordiv"), [a, b]):
            return abs(b) > 0.1 and cmath.isfinite(a) and cmath.isfinite(b)
        case (("__lshift__" | "__rshift__" | "factorial"), [*_, last]):
            return 0 <= last <= 20
        case "Int", [float(number)]:
            return cmath.isfinite(number)
        case "pow", [a, b] if isinstance(a, complex) or isinstance(b, complex):
            return a != 0 and cmath.isfinite(a) and cmath.isfinite(b)
        case "log", [a, b] if isinstance(a, complex) != isinstance(b, complex):
            return (b if isinstance(a, complex) else a) > 0
        case "angle", [number]:
            return not cmath.isnan(number) and str(number) != "-0.0"
        case "sum", [[complex(), *_]]:  # torch clears the list
            return False
        case "isidentifier", [text]:
            return "_" not in text
        case "center", [text, width, *_] if width < len(text):
            return False
        case (("center" | "ljust" | "rjust"), [_, _, text]) | ("ord", [text]):
            return len(text) == 1
    return "" not in arguments[1:]


def same(found, expected, tolerance):
    if isinstance(expected, torch.Tensor):
        return found.dtype == expected.numpy().dtype and np.array_equal(found, expected.numpy(), equal_nan=True)
    if isinstance(expected, dict):
        return same(list(found.items()), list(expected.items()), tolerance)
    if isinstance(expected, list | tuple):
        return len(found) == len(expected) and all(same(*pair, tolerance) for pair in zip(found, expected))
    if tolerance == SCALAR_TOLERANCE and found == expected:  # an int may stand for a float
        return True
    if isinstance(expected, float | complex) and type(found) is type(expected):
        if not cmath.isfinite(expected):
            return str(found) == str(expected) or (isinstance(found, complex) and not cmath.isfinite(found))
        return cmath.isclose(found, expected, rel_tol=tolerance, abs_tol=1e-14)
    return type(found) is type(expected) and found == expected


def outcome(function, arguments):
    arguments = copy.deepcopy(arguments)
    try:
        return [function(*arguments)]
    except NotImplementedError:
        raise
    except (RuntimeError, ArithmeticError, LookupError, ValueError):
        return []


@pytest.mark.parametrize(("name", "signatures"), overloads().items(), ids=overloads())
def test_builtin(name, signatures):
    module, rng, wrong = torch.jit.script(type("Host", (torch.nn.Identity,), {})()), random.Random(0), []
    for index, types in enumerate(signatures):
        names = [f"a{i}" for i in range(len(types))]
        parameters = "".join(f", {each}: {annotation(type_)}" for each, type_ in zip(names, types))
        call = f"ops.{name.replace('::', '.')}({', '.join(names)})"
        body = f"    result = {call}\n    return (result, {''.join(each + ', ' for each in names)})\n"
        module._c._define(module._concrete_type, f"def f{index}(self{parameters}):\n{body}", {"ops": torch.ops}.get)
    torch.jit.save(module, file := io.BytesIO())
    loaded = opscript.load(io.BytesIO(file.getvalue()), backend="python")
    for index, types in enumerate(signatures):
        tolerance = SCALAR_TOLERANCE if "number" in types else 1e-9
        for _ in range(CALLS):
            arguments = [sample(type_, rng) for type_ in types]
            if is_defined(name, arguments) and (expected := outcome(module._c._get_method(f"f{index}"), arguments)):
                found = outcome(getattr(loaded, f"f{index}"), arguments)
                if not same(found, expected, tolerance):
                    wrong.append((arguments, found, expected))
    assert not wrong, wrong[:3]
