"""The native backend against the interpreter: numbers, control flow, lists, writes and errors."""

import itertools
import textwrap

import numpy as np
import pytest
import random_nests
from native_programs import agree, script, story

import opscript

RANDOM = np.random.default_rng(0)
INTS = [0, 1, -1, 2, 7, -7, 63, 2**31, 2**53 + 1, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 0.5, -2.5, 3.0, 1e308, 2.0**53, float("inf"), float("nan")]


def floats(*shape, dtype="float32"):
    return RANDOM.standard_normal(shape).astype(dtype)


def whole(*shape, dtype="float32", high=4):
    return RANDOM.integers(0, high, shape).astype(dtype)


@pytest.mark.parametrize("seed", range(25))
def test_random_chains_of_operators(seed):
    random_nests.check(seed)


@pytest.mark.parametrize(
    "expression",
    ["a + b", "a - b", "a * b", "a / b", "a // b", "a % b", "a < b", "a == b", "-a", "abs(a)", "a**2", "a // 4",
     "a % 8", "int(a)", "round(b)", "math.floor(b)", "math.sqrt(b)", "math.log(a)", "math.exp(b)", "divmod(a, b)"],
)  # fmt: skip
def test_arithmetic_is_pythons(expression):
    for (left, firsts), (right, seconds) in itertools.product([("int", INTS), ("float", FLOATS)], repeat=2):
        source = f"def f(a: {left}, b: {right}): return {expression}"
        assert "native" in story(agree(source, *itertools.product(firsts, seconds), stays_native=False))


@pytest.mark.parametrize(
    "expression", ["a << b % 70", "a >> b", "a & b, a | b, a ^ b, ~a", "math.gcd(a, b)", "min(a, b)"]
)
def test_integer_operators_are_pythons(expression):
    agree(f"def f(a: int, b: int): return {expression}", *itertools.product(INTS, INTS), stays_native=False)


def test_early_returns_breaks_and_calls():
    source = """
        def first_over(x, limit: float) -> int:
            for i in range(x.size(0)):
                if x[i] < 0:
                    continue
                if x[i] > limit:
                    return i
            return -1

        def f(x, limit: float):
            total = 0
            while True:
                found = first_over(x, limit)
                if found < 0:
                    break
                total, limit = total + found, limit + 0.5
            return total
    """
    agree(source, (floats(50), 0.0), (floats(9), 0.3), (floats(70), 9.0))


def test_a_total_that_starts_as_an_int():
    agree(
        "def f(xs: List[float]):\n total = 0\n for x in xs: total += x * x\n return total", ([0.5] * 40,), ([1.5] * 99,)
    )


def test_lists_of_numbers_change_places():
    source = """
        def f(a: List[int], b: List[int]):
            above, spare = list(range(len(b) + 1)), [0] * (len(b) + 1)
            for i, x in enumerate(a):
                row = [i + 1]
                for j, y in enumerate(b):
                    row.append(min(above[j] + (0 if x == y else 1), min(above[j + 1], row[j]) + 1))
                above, spare = row, above
            return above[-1], spare
    """
    agree(source, *[(whole(n, dtype=int).tolist(), whole(m, dtype=int).tolist()) for n, m in [(30, 41), (90, 12)]])


def test_a_list_with_two_names_stays_one_list():
    source = """
        def f(n: int):
            first = [0] * n
            latest = first
            for i in range(n):
                latest[0] += 1
                if i == 20:
                    latest = [5] * n
            return first, latest
    """
    agree(source, (30,), (12,), stays_native=False)


@pytest.mark.parametrize("ending", ["torch.stack(rows, 1)", "torch.cat(rows)", "rows", "rows[-2] + rows.pop()"])
def test_lists_of_tensors(ending):
    source = f"""
        def f(x):
            rows, state = [], torch.zeros_like(x[0])
            for row in x:
                state = state * 2 % 5 + row
                rows.append(state)
            return {ending}
    """
    agree(source, (whole(40, 3, 5),), (whole(50, 3, 5),), (whole(45, 2, 300),))


def test_a_carried_tensor_changes_shape():
    agree("def f(x):\n while x.size(0) > 1: x = x[1:] - x[:-1]\n return x", (whole(9, 2),), (whole(12, 2),))


def test_a_merged_tensor_is_still_the_callers():
    function, x = script("def f(x, c):\n if c > 0: x = x * 2\n return x"), floats(5)
    assert not np.shares_memory(function(x, np.array(1.0)), x)
    assert function(x, np.array(-1.0)) is x


def test_a_write_through_a_merged_tensor_reaches_its_source():
    source = "def f(a, b, c):\n target = a if c > 0 else b\n target.add_(1)\n return a - b"
    agree(source, *[(floats(3), floats(3), np.array(c)) for c in (1, -1)], stays_native=False)


def test_results_are_views_where_they_should_be():
    x = floats(4, 6)
    row, twice, turned = script("def f(x):\n y = x * 2\n return x[1], y, y.t()")(x)
    assert np.shares_memory(row, x) and np.shares_memory(twice, turned) and not np.shares_memory(twice, x)


@pytest.mark.parametrize("rows", [3, 500])
def test_writes_before_an_error_happen_once(rows):
    source = "def f(x, n: int):\n for i in range(n):\n  x[i, ::-1 * -2] += i + 1\n return x"
    agree(source, (whole(rows, 9), rows), (whole(rows, 9), rows + 1), (whole(rows, 9), 2), stays_native=False)


@pytest.mark.parametrize(
    "statement",
    ["x[i, j] = v[:, 0]", "x[i] = v", "x.index_add_(0, i, v, alpha=2)", "x.index_put_((i, j), v[:, 1], True)",
     "x.scatter_(1, j[None], 7.0)", "x.scatter_add_(0, i[:, None], v)", "x = x.scatter(0, i[:, None], v) + x"],
)  # fmt: skip
def test_scattered_writes(statement):
    source = f"def f(x, i, j, v):\n {statement}\n return x"
    calls = [(whole(6, n), whole(m, dtype=int), whole(m, dtype=int), whole(m, n)) for n, m in [(20, 9), (33, 40)]]
    agree(source, *calls)
    agree(source, (whole(6, 5), np.array([1, 9]), np.array([0, 9]), whole(2, 5)), stays_native=False)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8", "uint8", "int64", "bool"])
def test_extremes_take_the_first_and_keep_nans(dtype):
    source = "def f(x): return x.max(0), x.min(1), x.amax(), x.t().max(1).indices, "
    source += "x.float().topk(3), x.float().topk(3, 0, False)"
    x = whole(70, 150, dtype=dtype, high=50)
    if x.dtype.kind == "f":
        x[3, 100] = x[3, 140] = x[60, 100] = np.nan
        x[5], x[6, 7] = -np.inf, np.inf
    agree(source, (x,), (x[:33, :17].copy(),))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("sizes", [(1, 300, 70), (67, 130, 259), (200, 5, 3), (7, 1100, 1), (130, 700, 130)])
def test_matrix_products(sizes, dtype):
    m, k, n = sizes
    a, b = whole(m, k, dtype=dtype), whole(k, n, dtype=dtype)
    source = "def f(a, b, c): return a @ b, (a @ c.t() + 1).relu()"
    agree(source, (a, b, b.T.copy()), (a[: m // 2 + 1, 1:], b[1:, : n // 2 + 1], b.T.copy()[:, 1:]))


@pytest.mark.parametrize(
    "call",
    ["conv2d(x, w, b, padding=1)", "conv2d(x, w[:, :4], b, 2, 2, 2, 2)", "conv2d(x, w[:8, :1], groups=8)",
     "conv2d(x, w[:, :, :1, :1])", "conv_transpose2d(x, w[:8], None, 2, 1, 1)", "avg_pool2d(x, 2)",
     "max_pool2d(x, 3, 2, 1)"],
)  # fmt: skip
def test_convolutions(call):
    calls = [(whole(n, 8, h, w), whole(70, 8, 3, 3), whole(70)) for n, h, w in [(2, 30, 37), (1, 7, 7), (3, 9, 20)]]
    agree(f"def f(x, w, b): return torch.nn.functional.{call}", *calls)


@pytest.mark.parametrize("first_length", [10, 4_000_000])
def test_long_sums_stay_accurate(first_length):
    function = script("def f(x): return x.sum(), x.view(-1, 2).sum(0)")
    for length in (first_length, 20, 3_000_000):
        total, columns = function(np.full(length, 0.1, np.float32))
        np.testing.assert_allclose([total, *columns * 2], length * 0.1, rtol=2e-5)


def test_arithmetic_has_numpys_bits():
    source = "def f(x, y, k: float): return (x * y + k) / (x - y).abs().sqrt() - x / 3, x.half() * y.half() + 0.1"
    agree(source, (floats(1001), floats(1001), 0.1), (floats(77, dtype="float64"), floats(77), 1e-3))


def test_sizes_that_vary_cost_few_compilations():
    function = script("def f(x, y): return (x * y).sum(0)")
    for rows, columns in itertools.product(range(2, 30), repeat=2):
        assert function(np.ones((rows, columns)), np.ones(columns)).tolist() == [rows] * columns
    assert len(function._dispatcher.versions) <= 5


def test_defaults_and_keywords():
    function, x = script("def f(x, scale: float = 2.0, shift: int = 1): return x * scale + shift"), floats(3)
    for _ in range(2):
        np.testing.assert_array_equal(
            [function(x), function(x, 3.0), function(shift=0, x=x)], [x * 2 + 1, x * 3 + 1, x * 2]
        )
        with pytest.raises(TypeError, match="missing"):
            function()


def test_explain_names_what_stays_in_python():
    function = script("def f(x):\n    y = torch.linalg.svdvals(x * 2)\n    return y + 1\n")
    lines = function.explain(floats(5, 5)).splitlines()
    assert [line.split()[0] for line in lines[1:]] == ["native", "python", "native"]
    assert ":2: aten::linalg_svdvals: it has no native form" in lines[2]


def test_a_select_on_a_constant_does_not_abort_llvm():
    agree("def f(x): return torch.nn.functional.softshrink(x, 0.0)", (floats(5, 5, dtype="float64"),))


def test_a_nest_with_several_conditions_stays_native():
    agree("def f(x, n: int): return x.index_select(0, torch.arange(64) % n)", (floats(50), 50), (floats(50), 7))


def test_a_list_that_an_early_return_gives_back():
    source = """
        def f(x):
            seen = [x + 1]
            if bool(x.sum() > 0):
                return x, seen
            return -x, seen
    """
    agree(source, (whole(5) + 1,), (-whole(5),))


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "uint8", "uint32", "int64", "bool"])
def test_sorts_are_stable_with_nan_last(dtype):
    source = "def f(x): return x.sort(), x.sort(0, True), x.median(1), x.kthvalue(2), x.topk(2, 1, False), x.cummax(1)"
    calls = [RANDOM.integers(-20, 20, shape).astype(dtype) for shape in [(3, 70), (130, 5), (2, 1000)]]
    for x in calls if dtype.startswith("float") else ():
        x.flat[::97], x.flat[1::5] = np.nan, -0.0
    native = agree(source, *zip(calls))
    assert (np.signbit(native(calls[0])[0].values) == np.signbit(np.sort(calls[0], kind="stable"))).all()


def test_a_loop_over_what_a_mask_leaves():
    source = """
        def f(x):
            order, kept = x.argsort(descending=True), []
            while order.numel() > 0:
                kept.append(int(order[0]))
                order = order[1:][x[order[0]] - x[order[1:]] > 0.3]
            return torch.tensor(kept), x.nonzero(), x.masked_select(x > 9)
    """
    agree(source, (floats(40),), (floats(7),))


@pytest.mark.parametrize("items", [[3, -1, 4, 1, 5, 9, 2, 6, 5, 3], [0.1, 1e16, 0.3, -1e16, 0.7] * 2])
@pytest.mark.parametrize(
    "body",
    ["return xs[k:], xs[:k], xs[k::-2], xs[1:-1:3] + xs", "return sum(xs), min(xs), max(xs), k in xs, 3 ** abs(k)",
     "ys = xs[:]; ys.insert(k, xs[0]); ys.reverse(); ys += ys; return ys.pop(k), ys",
     "return torch.tensor(xs), torch.tensor(xs, dtype=torch.float64).tolist()"],
)  # fmt: skip
def test_operators_on_lists_of_numbers(body, items):
    agree(f"def f(xs: List[{type(items[0]).__name__}], k: int): {body}", *((items, k) for k in (0, 3, -4, 12, -20)))


def test_a_private_panel_whose_last_part_is_padding():
    agree("def f(x, w): return F.conv2d(x, w, None, 2, 1)", (whole(1, 16, 160, 160), whole(32, 16, 3, 3)))


@pytest.mark.parametrize(
    "options", ["2, 1, 1", "(3, 1), (0, 2), (2, 0), 2", "4, 0, 0, 1, 2", "1, 4", "(2, 5), 1, 0, 4, 3"]
)
def test_transposed_convolutions_touch_only_what_they_should(options):
    x = whole(2, 8, 9, 20)
    x[0, 1, 3, 4] = np.nan
    agree(
        f"def f(x, w): return F.conv_transpose2d(x, w, None, {options})",
        (x, whole(8, 5, 3, 4)),
        (x[..., 1:8], whole(8, 5, 3, 4)),
    )


@pytest.mark.parametrize("dtype", ["float32", "uint8", "float64"])
def test_strided_stores_that_lie_side_by_side(dtype):
    source = "def f(x): return torch.stack([x[:, 2], x[:, 0] + 1, x[:, 1]], -1), x * x[:, :1], torch.cat([x, x], 1)"
    agree(source, *[(whole(rows, 3, dtype=dtype, high=9),) for rows in (5001, 70, 16)])


@pytest.mark.parametrize("expression", ["x % 0", "x // 0", "x.fmod(0)", "x.div(y, rounding_mode='trunc')"])
def test_no_elements_may_be_divided_by_zero(expression):
    arguments = np.zeros((0, 2), "int64"), np.zeros(2, "int64")
    assert agree(f"def f(x, y): return {expression}", arguments)(*arguments).shape == (0, 2)


@pytest.mark.parametrize("dtype", ["float32", "int32", "float64", "int64"])
def test_negating_a_column_in_place(dtype):
    width = np.dtype(dtype).itemsize  # the stride that NumPy's own `negative` gets wrong
    for backend in ("interpreter", "python", "native"):
        x = np.arange(3 * width, dtype=dtype).reshape(3, width)
        opscript.CompilationUnit("def f(x): x[:, 1].neg_()", backend=backend).f(x)
        assert x[:, 1].tolist() == [-1, -1 - width, -1 - 2 * width]


@pytest.mark.parametrize(
    ("body", "apart_at"),
    [
        ("seen = [y]\nif n: seen.append(z)\nreturn [y, *seen[:1]], seen", None),
        ("seen = [z]\nfor i in range(n): seen.append(y)\nreturn seen", None),
        ("seen = [y]\nfor i in range(n): seen.append(seen[-1])\nreturn seen", None),
        ("seen = [y]\nfor i in range(n): seen.append(z * i)\nreturn seen[n - n], y", None),
        ("seen = [x]\nfor i in range(n): seen.append(z * i)\nreturn seen[n - n] if n > 1 else y", None),
        ("seen = [y]\nfor i in range(n): seen.append(seen[-1] * 2)\nreturn seen, z", 4),
        ("return (y if n else z), (y if n > 1 else x * 3)", 1),
        ("a, b = y, y\nfor i in range(n): a, b = a + b, a\nreturn a, b", 4),
        ("best = x\nfor i in range(n):\n  y = y * 2\n  if i < 2: best = y\nreturn y, best", 4),
        ("a, b = z, x\nfor i in range(n):\n  t = a + 1\n  for j in range(i): a, b = t, a\nreturn a, b", 2),
        ("for i in range(n):\n  if i == 2: return y, z\n  y = z = y + 1\nreturn y * 2, z", 1),
        ("for i in range(n):\n  if i == 2: return y\n  y = x\nreturn z", 1),
    ],
)
def test_results_share_memory_as_in_python(body, apart_at):
    def sharing(function, n):
        arrays, pending = [x := np.ones(3)], [function(x, n)]
        while pending:
            if isinstance(item := pending.pop(), np.ndarray):
                arrays.append(item)
            else:
                pending += item
        return [np.shares_memory(*pair) for pair in itertools.combinations(arrays, 2)]

    source = "def f(x, n: int):\n" + textwrap.indent(f"y, z = x + 1, x + 2\n{body}", "  ")
    native, reference = script(source), script(source, "interpreter")
    assert [sharing(native, n) for n in range(5)] == [sharing(reference, n) for n in range(5)]
    if apart_at:
        agree(source, (np.ones(3), apart_at))


def test_a_divisor_that_can_only_be_zero():
    source = "def f(k: int):\n  for i in range(k):\n    for j in range(1):\n      if 1 // j < k: break\n  return k"
    agree(source, (0,), (2,), stays_native=False)


def test_a_tall_product():
    agree("def f(x, v): return x.t() @ x, x.t() @ v", (whole(3001, 37), whole(3001)), (whole(1500, 37), whole(1500)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_powers_in_halves(dtype):
    x = np.array([0, -0.0, 1e-30, 1e30, -2, 3, np.inf, -np.inf, np.nan], dtype)
    agree("def f(x): return x**1.5, x**-1.5, x**-3, x**3.5", (x,), tolerance=1e-6)


def test_a_few_picks_are_computed_and_the_rest_is_not():
    source = "def f(x, at): return (x * 2 + torch.arange(x.size(1)) - x[:, :1]).gather(1, at), (x + 1)[at[:2], at[3]]"
    function = agree(source, (whole(40, 99), whole(40, 1, dtype="int64", high=40)))
    assert "2 loop nests" in story(function)


def test_cheap_elements_are_computed_again_rather_than_stored():
    source = "def f(x):\n  centred = x - x.mean(1, True)\n  return centred * (centred * centred).amax(1, True)"
    assert "3 loop nests" in story(agree(source, (whole(40, 63),), tolerance=1e-5))


def test_large_results_own_their_memory():
    function = script("def f(x): return x + 1")
    results = [function(np.full(50_000 + step, step, "f")) for step in range(40)]
    del results[::2]
    results += [function(np.full(50_000, step, "f")) for step in range(20)]
    assert [set(each.tolist()) for each in results] == [{step + 1} for step in [*range(1, 40, 2), *range(20)]]
    grown = results.pop()
    grown.resize(900_000, refcheck=False)
    assert grown.flags.owndata and grown[49_999] == 20 and grown[-1] == 0
    assert np._core.multiarray.get_handler_name() == "default_allocator"


@pytest.mark.parametrize("order", [1, 3, 17])
def test_small_linear_systems(order):
    source = """
        def f(a, b):
            solved = torch.linalg.solve(a, b), torch.linalg.solve(a, b[:, 0])
            return solved, a.inverse(), a.det(), torch.linalg.cholesky(a @ a.T)
    """
    a, b = floats(order, order, dtype="float64"), floats(order, 2, dtype="float64")
    function = agree(source, (a, b), tolerance=1e-8)
    with pytest.raises(RuntimeError, match="singular"):
        function(a * np.arange(order), b)
    batch = "def f(a): return a.inverse(), a.det(), torch.linalg.cholesky(a @ a.mT), torch.linalg.solve(a, a * a)"
    agree(batch, (floats(2, 9, order, order, dtype="float64") + 4 * np.eye(order),), tolerance=1e-8)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_frexp_is_exact(dtype):
    with np.errstate(over="ignore"):
        agree("def f(x): return x.frexp()", (np.array([*FLOATS, 1e-7, -1e-40, 1e-310], dtype),))


@pytest.mark.parametrize(
    "change, stays_native",
    [("row = table[1]; row[0] = 7", True), ("table.append([k] * n); table[-1][0] += table[0][1]", True),
     ("table.append([1] * (n + 1))", False), ("table[0] = table[1]; table[0][0] = 7", False),
     ("row = [k] * n; table.append(row); row[0] = 7", False), ("table[0].append(3)", False),
     ("table.append(table[0]); table[0][0] = 7", False),
     ("row = table.pop(); table.append([9] * n); k = row[1]", False)],
)  # fmt: skip
def test_a_table_of_lists(change, stays_native):
    source = f"""
        def f(n: int, k: int):
            table = [[i * j for j in range(n)] for i in range(n)]
            {change}
            return [item + k for row in table for item in row], sum(table[1]), table[1][1:], table[k][k]
    """
    agree(source, (4, 1), (40, -2), stays_native=stays_native)


def test_a_table_that_the_caller_has():
    table = [[1, 2, 3], [4, 5, 6]]
    agree("def f(table: List[List[int]], k: int): return table[k][k]", (table, 1), (table, 0))
    agree("def f(table: List[List[int]], k: int): table[k][k] = 9", (table, 1), stays_native=False)


@pytest.mark.parametrize("shape, order", [((3, 2**18, 2), "F"), ((2, 3, 2**18), "C"), ((2**19, 3), "C")])
def test_long_sums_stay_accurate_in_every_layout(shape, order):
    function = script("def f(x): return x.mean(), x.max(), x.flatten().mean(0), x.flatten().argmax(0), x[1:].mean()")
    np.testing.assert_allclose(function(np.full(shape, 0.1, "f", order))[::2], 0.1, rtol=2e-5)
