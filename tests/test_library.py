import copy
import itertools
from typing import NamedTuple

import numpy as np
import pytest

import opscript
from opscript import SchemaError, Tensor
from opscript.library import KernelError, Library, infer_schema, meta, opcheck

backends = pytest.mark.parametrize("backend", ["interpreter", "python", "native"])
X = np.arange(6, dtype=np.float32).reshape(2, 3)
X.flags.writeable = False
NUMBERS = itertools.count()


@pytest.fixture
def lib():
    return Library(f"test{next(NUMBERS)}")


def define(lib, schema, kernel, **options):
    return opscript.op(f"{lib.ns}::f{schema}", **options)(kernel)


def scripted(lib, body, backend, parameters="x"):
    source = f"def g({parameters}):\n    " + body.replace("; ", "\n    ").replace("f(", f"torch.ops.{lib.ns}.f(")
    return opscript.CompilationUnit(source, backend=backend).g


def test_overloads_and_kernels_by_dtype(lib):
    lib.define("f(Tensor x) -> str")
    lib.define("f.number(int x, *, int from=2) -> int")
    f = getattr(opscript.ops, lib.ns).f
    with pytest.raises(NotImplementedError, match="::f has no kernel"):
        f(X)
    lib.impl("f.number", lambda x, *, from_: x - from_)
    lib.impl("f", lambda x: "floating", "CPU", dtype=[opscript.float32, opscript.float64])
    lib.impl("f", lambda x: "never", "CUDA")
    assert (f(X), f(5), f.number(5, from_=1)) == ("floating", 3, 4)
    with pytest.raises(NotImplementedError, match="for int8, only for float32, float64"):
        f(X.astype(np.int8))
    lib.impl("f", lambda x: "other")
    assert (f(X), f(X.astype(np.int8))) == ("floating", "other")
    with pytest.raises(SchemaError, match="did you mean 'Meta'"):
        lib.impl("f", print, "Mata")


@pytest.mark.parametrize("composite", [False, True])
@pytest.mark.parametrize(
    ("declared", "value", "write"),
    [
        ("int[]", [2, 1], list.sort),
        ("int[]?", [2, 1], list.pop),
        ("int[][]", [[2, 1]], lambda rows: rows[0].clear()),
        ("Tensor[]", [np.ones(1), np.zeros(1)], list.reverse),
        ("Dict(str, int)", {"a": 1}, lambda table: table.update(b=table.pop("a"))),
        ("Dict(str, Tensor)", {"a": np.ones(1)}, dict.clear),
    ],
)
def test_a_write_to_a_container_arrives_or_raises(lib, declared, value, write, composite):
    for name, mark in (("unmarked", ""), ("marked", "(a!)")):
        lib.define(f"{name}({declared}{mark} items) -> ()")
        lib.impl(name, lambda items: write(items) and None, "Composite" if composite else "CPU")
    given, namespace = copy.deepcopy(value), getattr(opscript.ops, lib.ns)
    with pytest.raises(ValueError, match="changed 'items', which is read-only"):
        namespace.unmarked(given)
    assert repr(given) == repr(value)
    namespace.marked(given)
    assert repr(given) != repr(value)


def test_a_marked_list_of_tensors_grows(lib):
    f = define(lib, "(Tensor[](a!) items) -> ()", lambda items: items.append(items[0] * 2))
    items = [first := opscript.ones(1)]
    f(items), f(items)
    assert items[0] is first and [item.item() for item in items] == [1, 2, 2] and type(items[2]) is opscript.Tensor


def test_containers_reach_the_kernel_as_read_only_copies(lib):
    def kernel(pair, items, table, maybe, sizes):
        assert not any(array.flags.writeable for array in (pair[0], items[0], table["a"])) and maybe is None
        return [*sizes, pair[1]]

    f = define(lib, "((Tensor, int) pair, Tensor[] items, Dict(str, Tensor) t, Tensor? m, int[2] s=1) -> int[]", kernel)
    x = opscript.ones(2)
    assert f((x, 7), (x,), {"a": x}, None) == f((x, 7), [x], {"a": x}, None) == [1, 1, 7]


@pytest.mark.parametrize(
    ("returns", "result", "message"),
    [
        ("(Tensor a, Tensor b)", (X, X, X), r"must return 2 values \(Tensor a, Tensor b\), not 3 values"),
        ("(Tensor a, Tensor b)", X, "not an array of float32"),
        ("(Tensor a, Tensor b)", (X, None), "Tensor as result 'b', not None"),
        ("(Tensor, int)", (X, 1.5), "int as result 1, not a value of type float"),
        ("Tensor", (X,), "Tensor as the result, not a tuple of 1"),
        ("Tensor", np.array(["a"]), "not an array of <U1"),
        ("Tensor[]", [X, 2], r"Tensor as item \[1\] of the result"),
        ("Tensor?", 2, r"Tensor\? as the result"),
        ("((Tensor))", X, r"\(Tensor\) as the result"),
        ("()", X, "must return nothing"),
    ],
)
def test_results_are_checked(lib, returns, result, message):
    with pytest.raises(KernelError, match=f"{lib.ns}::f .*{message}"):
        define(lib, f"() -> {returns}", lambda: result)()


def test_numpy_scalars_become_what_the_schema_says(lib):
    schema = "(Tensor x) -> (Tensor, int, float, bool, Scalar, Tensor[])"
    results = define(lib, schema, lambda x: (x.sum(), x.argmax(), 1, x.any(), x.max(), (x + 1,)))(X)
    assert list(map(type, results)) == [np.ndarray, int, float, bool, float, list]


@backends
def test_an_undeclared_write_fails_and_changes_nothing(lib, backend):
    for composite in (False, True):
        define(lib, "(Tensor x) -> Tensor", lambda x: x[0].__iadd__(1) + 1, composite=composite)
        x = X.copy()
        with pytest.raises((ValueError, RuntimeError), match=f"{lib.ns}::f, which may only read 'x'"):
            scripted(lib, "return f(x)", backend)(x)
        np.testing.assert_array_equal(x, X)


@backends
def test_aliases_are_as_declared(lib, backend):
    for schema, first in [("(Tensor x) -> Tensor", 0), ("(Tensor(a) x) -> Tensor(a)", 1)]:
        define(lib, schema, lambda x: x[0])
        x = X.copy()
        assert scripted(lib, "f(x).add_(1); return x[0, 0] * 1", backend)(x) == x[0, 0] == first
    assert not getattr(opscript.ops, lib.ns).f(X).flags.writeable


@backends
def test_calls_are_never_dropped_merged_or_folded(lib, backend):
    calls = []
    define(lib, "(int n) -> int", lambda n: calls.append(n) or len(calls))
    g = scripted(lib, "f(0); return f(1) + f(1)", backend, "")
    assert (g(), g()) == (5, 11)


@backends
def test_a_kernels_exception_keeps_its_class(lib, backend):
    define(lib, "(Tensor x) -> Tensor", lambda x: {}["key"])
    with pytest.raises(KeyError, match=f"in the kernel of {lib.ns}::f"):
        scripted(lib, "return f(x)", backend)(X)


@backends
def test_a_composite_runs_eagerly_and_scripted(lib, backend):
    def centred(x, scale):
        mean = x.sum(-1, keepdim=True) / x.shape[-1]
        return (x - mean) * scale + opscript.ones(1), mean

    f = define(lib, "(Tensor x, float scale=2) -> (Tensor out, Tensor mean)", centred, composite=True)
    counts = X.astype(np.int64)
    want = np.array([[-1, 1, 3]] * 2, np.float32)
    np.testing.assert_array_equal(f(counts).out, want, strict=True)
    np.testing.assert_array_equal(scripted(lib, "return f(x).out", backend)(counts), want, strict=True)


@backends
def test_a_composite_branches_on_what_only_the_call_shows(lib, backend):
    def choose(x, bias):
        x = x if bias is None else x + bias
        return x * 2 if x.sum() > 0 else x

    define(lib, "(Tensor x, float? bias) -> Tensor", choose, composite=True)
    g = scripted(lib, "return f(x, -9.0 if x[0, 0] > 0 else None)[0]", backend)
    assert g(X).tolist() == [0, 2, 4] and g(X + 1).tolist() == [-8, -7, -6]


def test_a_composite_is_inlined(lib):
    from opscript.jit.passes.specialize import specialize

    define(lib, "(Tensor x) -> Tensor", lambda x: (1 - x).tanh() * x, composite=True)
    graph = specialize(scripted(lib, "return f(x)", "python").graph, [opscript.parse_type("Float(n)")])
    kinds = {node.kind for node in graph.nodes()}
    assert "aten::tanh" in kinds and f"{lib.ns}::f" not in kinds


@pytest.mark.parametrize("rule", [lambda x: x.new_empty([x.shape[0], 2]), lambda x: meta(x.dtype, [x.shape[0], 2])])
def test_a_shape_rule_types_the_result(lib, rule):
    define(lib, "(Tensor x) -> Tensor", lambda x: x[:, :2] + 1).register_fake(rule)
    g = scripted(lib, "return f(x) * 2", "native")
    assert str(opscript.jit.infer_shapes(g.graph, ["Float(n, 3)"]).outputs[0].type) == "Float(n, 2)"
    assert g(X).tolist() == [[2, 4], [8, 10]]


@backends
def test_a_wrong_shape_rule_is_an_error_and_not_a_wrong_result(lib, backend):
    f = define(lib, "(Tensor x) -> Tensor", lambda x: x[:1] + 1)
    f.register_fake(opscript.empty_like)
    assert f(X).shape == (1, 3)
    with pytest.raises(KernelError, match=r"gives Float\(2, 3\) for the result, but the kernel returned Float\(1, 3\)"):
        scripted(lib, "return f(x) * 2", backend)(X)
    with pytest.raises(KernelError, match="shape rule"):
        opcheck(f, (X,))


@pytest.mark.parametrize(
    ("schema", "kernel", "message"),
    [
        ("(Tensor x) -> Tensor", lambda x: x.T, "is an alias of 'x'"),
        ("(Tensor x) -> (Tensor a, Tensor b)", lambda x: (x + 1,) * 2, "'b' .* is an alias of result 'a'"),
        ("(Tensor x) -> ()", lambda x: x.fill(7), "writes to 'x'"),
        ("(Tensor(a!) x) -> Tensor(a!)", lambda x: x + 1, "must be 'x' itself"),
        ("(Tensor x) -> int", lambda x: next(NUMBERS), "declared pure"),
    ],
)
def test_opcheck_finds_broken_promises(lib, schema, kernel, message):
    with pytest.raises(KernelError, match=message):
        opcheck(define(lib, schema, kernel, pure=True), (X,))


def test_opcheck_passes_a_sound_operator_and_leaves_the_arguments(lib):
    x = X.copy()
    f = define(lib, "(Tensor(a!) x, *, int[2] n) -> Tensor(a!)", lambda x, *, n: np.add(x, sum(n), out=x))
    assert opcheck(f, (x,), {"n": 2}) == {"test_schema": "SUCCESS"}
    np.testing.assert_array_equal(x, X)


def test_defining_twice_names_both_places(lib):
    lib.define("f() -> ()")
    with pytest.raises(SchemaError, match=r"twice: at .*test_library.py:\d+ and at .*test_library.py:\d+"):
        lib.define("f(int n) -> ()")
    lib.impl("f", print)
    with pytest.raises(SchemaError, match="gets a kernel twice"):
        lib.impl("f", print)


def test_a_cell_can_be_edited_and_run_again(lib):
    notebook = {"__name__": "__main__", "opscript": opscript}
    cell = f"@opscript.op('{lib.ns}::f(int n) -> int')\ndef f(n): return n + 1\n"
    exec(compile(cell, "<cell 1>", "exec"), notebook)
    assert notebook["f"](1) == (f := getattr(opscript.ops, lib.ns).f)(1) == 2
    exec(compile("\n" + cell.replace("+ 1", "+ 5"), "<cell 2>", "exec"), notebook)
    assert notebook["f"](1) == f(1) == 6
    with pytest.raises(SchemaError, match="defined twice"):
        exec(compile(cell + cell, "<cell 3>", "exec"), notebook)


@pytest.mark.parametrize("namespace", ["aten", "math", "__private", "not a name"])
def test_namespaces_that_are_taken_are_refused(namespace):
    with pytest.raises(SchemaError, match=namespace):
        Library(namespace)


class Pair(NamedTuple):
    low: Tensor
    count: int


def test_schemas_from_annotations():
    def named(x: Tensor, out: np.ndarray, dims: list[int] = (0, 1), *, scale: float | None = None, m="a") -> Pair: ...
    def single(xs: "list[Tensor | None]", dtype: opscript.dtype = opscript.int8) -> tuple[Tensor]: ...
    def unknown(x: bytes) -> None: ...

    assert infer_schema(named, mutates_args=["out"]) == (
        '(Tensor x, Tensor(a0!) out, int[] dims=[0, 1], *, float? scale=None, str m="a") -> (Tensor low, int count)'
    )
    assert infer_schema(single) == "(Tensor?[] xs, ScalarType dtype=int8) -> ((Tensor))"
    with pytest.raises(SchemaError, match="unknown: a schema has no type for bytes"):
        infer_schema(unknown)


def test_op_with_no_schema():
    @opscript.op("inferred::pair")
    def pair(x: Tensor, extra: int = 1) -> Pair:
        """The least, and the count."""
        return Pair(x.min(), x.size + extra)

    assert pair(X).count == opscript.ops.inferred.pair(X, extra=1).count == 7
    assert (pair.__name__, pair.__doc__) == ("pair", "The least, and the count.")


def test_a_number_in_a_shape_rule_is_only_a_stand_in():
    library = opscript.library.Library("stand_in")
    library.define("scaled(Tensor x) -> (Tensor y, float top, int[] sizes)")
    library.impl("scaled", lambda x: (x / x.max(), float(x.max()), list(x.shape)))
    library.register_fake("scaled", lambda x: (opscript.empty_like(x), 0.0, []))
    f = opscript.CompilationUnit("def f(x):\n  r = torch.ops.stand_in.scaled(x)\n  return r.y + r.top + len(r.sizes)").f
    assert f(np.array([1, 2], "f")).tolist() == [3.5, 4]
    inferred = opscript.jit.infer_shapes(f.graph, ["Float(n)"])
    opscript.jit.verify(inferred)
    assert str(inferred.outputs[0].type) == "Float(n)"
