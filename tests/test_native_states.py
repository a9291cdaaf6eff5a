"""Loops that carry each layer's state in a list: they stay native, and a second name for the list still shows."""

import numpy as np
import pytest
import random_sharing
from native_programs import agree, agree_wholly, story

from opscript.jit.runtime.native import dispatch, signatures

rng = np.random.default_rng(0)

HELPERS = """
def layer(x, past: Optional[tuple[Tensor, Tensor]]):
    k, v = x + 1, x * 2
    if past is not None:
        k, v = torch.cat([past[0], k]), torch.cat([past[1], v])
    return (x + k.sum(0) - v.amax(0)) % 11, (k, v)

def step(x, past: Optional[list[tuple[Tensor, Tensor]]]):
    present = []
    for l in range(3):
        x, state = layer(x, None if past is None or len(past) == 0 else past[l])
        present.append(state)
    return x, present
"""
STARTS = {
    "made": "past = [(x, x * 3) for l in range(3)]",
    "prefilled": "x, past = step(x, None)",
    "none": "past: Optional[list[tuple[Tensor, Tensor]]] = None",
    "empty": "past: list[tuple[Tensor, Tensor]] = []",
    "callers": "past = given",
}
LOOPS = {
    "for": ["for i in range(n):", "    {}"],
    "break": ["for i in range(n):", "    {}", "    if i == stop: break"],
    "while": ["while n > 0:", "    {}", "    n -= 1"],
}


def program(*lines):
    header = "def f(x, given: list[tuple[Tensor, Tensor]], n: int, stop: int):"
    return HELPERS + "\n" + "\n    ".join([header, *lines])


def calls(*counts):
    def numbers(rows):
        return rng.integers(0, 9, (rows, 4)).astype(np.float32)

    return [(numbers(1), [(numbers(2), numbers(2)) for _ in range(3)], *each) for each in counts]


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("start", STARTS)
def test_a_list_that_each_pass_builds_anew(start, loop):
    lines = [STARTS[start], *(line.format("x, past = step(x, past)") for line in LOOPS[loop])]
    is_native = (start, loop) != ("callers", "while")  # there it may come out at the end, as the caller's own
    agree(program(*lines, "return x"), *calls((30, 25), (5, 0), (1, 9)), stays_native=is_native)
    agree(program(*lines, "return x, past"), *calls((30, 25), (5, 0), (1, 9), (0, 0)), stays_native=False)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_list_whose_items_are_set(loop):
    body = "for l in range(3): x, past[l] = layer(x, past[l])"
    lines = [STARTS["prefilled"], "same = past", *(line.format(body) for line in LOOPS[loop])]
    agree(program(*lines, "return x * 1, same"), *calls((30, 25), (5, 0), (0, 0)))


def test_lists_within_a_list():
    lines = [
        "states = [[x, x * 2], [x * 3, x * 4]]",
        "for i in range(n):",
        "    states[0][1] = (states[0][1] + states[1][0]) % 7",
        "    x = x + states[0][1]",
        "for i in range(n):",
        "    states[1] = [states[1][1] + 1, torch.cat([states[1][0], x])[-2:] % 5]",
        "return x * 1, states[1][0].sum(), states[0][1].sum()",
    ]
    agree(program(*lines), *calls((9, 0), (0, 0)))


SECOND_NAMES = {
    "first_is_changed": "past[0] = past[0] + 1; past = [past[1], past[0]]; x = x + first[0]",
    "first_is_read_after": "past[0] = past[0] + 1; past = [past[1], past[0]]",
    "changed_by_its_old_name": "first[0] = first[0] + 1; x = x + past[0]; past = [past[1], x]",
    "two_variables": "past[0] = past[0] + 1; x = x + other[0]; past = other = [x, past[0]]",
    "comes_back": "past[0] = past[0] + 1; past = first if i % 2 else [x, past[0]]",
    "is_kept": "past[0] = past[0] + 1; kept.append(past); past = [past[0], x]",
    "is_kept_and_set": "first[0] = first[0] + 1; kept.append(first)",
    "set_in_a_branch": "first[0] = first[1] + 1\n        if i % 2: first[1] = first[0] * 2",
    "set_in_an_inner_loop": "first[0] = first[1] + 1\n        for j in range(i): first[1] = first[0] + 2",
    "set_anywhere": "first[0] = first[1] + 1; first[i % 2] = first[0] * 2",
    "set_and_named": "first[0] = first[1] + other[0]; other = first",
    "grows": "past = past + [past[-1] + 1]",
    "set_and_grows": "first[0] = first[-1] + 1; first.append(first[0])",
    "twice_within": "kept[0][0] = kept[1][0] + 1; kept = [kept[0], kept[0]]",
}


@pytest.mark.parametrize("name", SECOND_NAMES)
def test_a_second_name_for_a_list_shows(name):
    lines = [
        "first = past = [x * 1, x * 2]",
        "other, kept = [x * 3, x * 4], [[x * 5], [x * 6]]",
        "for i in range(n):",
        f"    {SECOND_NAMES[name]}",
        "past[1] = past[1] + 100",
    ]
    for read in "x", "x + past[0]", "first[0] + first[1]", "other[0] + other[1]", "kept[0][0] + kept[-1][0]":
        agree(program(*lines, f"return ({read}) * 2"), *calls((5, 0)), stays_native=False)


@pytest.mark.parametrize("seed", range(40))
def test_random_uses_of_lists_and_views_agree_with_the_interpreter(seed):
    agree_wholly(random_sharing.program(seed), *random_sharing.calls(), same_layouts=False)


def test_the_callers_list_is_changed_by_the_first_pass():
    lines = ["for i in range(n):", "    given[0] = (x + i, x)", "    x, given = step(x, given)", "return x"]
    assert "python" in story(agree(program(*lines), *calls((5, 0)), stays_native=False))


@pytest.mark.parametrize("loop", LOOPS)
def test_a_tensor_that_starts_as_none(loop):
    body = "h = x + 1 if h is None else (h * 3 + x) % 7; x = x + h"
    lines = ["h: Optional[Tensor] = None", *(line.format(body) for line in LOOPS[loop]), "return x * 2"]
    agree(program(*lines), *calls((30, 25), (5, 0), (1, 9), (0, 0)))


def test_numpys_scalars_in_a_list_come_back_as_scalars():
    source = """
        import numpy as np
        def f(x: np.ndarray, n: int):
            totals = [x.sum(), x.max()]
            for i in range(n):
                totals = [totals[1] + x[0], totals[0] * 2]
            return totals
    """
    agree(source, (np.arange(4.0), 9))


def test_a_tensor_bounds_a_slice_natively():
    source = """
        def f(x, lengths):
            total = torch.zeros(())
            for row in range(x.size(0)):
                total = total + x[row, : lengths[row]].sum()
            return total
    """
    agree(source, (np.arange(40, dtype=np.float32).reshape(10, 4), np.arange(10) - 3))


@pytest.mark.parametrize("shaped", ["x[:n].view(n, 2, 2)", "x[:n].reshape(2, n, -1)", "x[0, None].expand(n, 4)"])
def test_a_size_from_the_data_shapes_a_view_natively_unless_it_is_minus_one(shaped):
    source = f"""
        def f(x, lengths):
            n = int(lengths.max())
            return {shaped} * 2
    """
    x = np.arange(40, dtype=np.float32).reshape(10, 4)
    agree(source, (x, np.array([3, 7])), (x, np.array([1, 1])))
    agree(source, *((x, np.array([n, n])) for n in (5, 0, -1, -2, 11)), stays_native=False)


def test_only_the_changes_to_the_callers_list_are_left_to_python():
    source = """
        def f(x, states: list[list[Tensor]]):
            state = states[0]
            y = (x + state[0].sum()) * state[1]
            state[0] = torch.cat([state[0], y])
            return y.relu() * 2, state
    """
    x = np.ones((1, 4), np.float32)
    lines = story(agree(source, (x, [[np.ones((3, 4), np.float32), x[0]]]), stays_native=False)).splitlines()
    assert [line.partition(": ")[2] for line in lines if "python" in line] == [
        "py::getitem: prim::ListArgument: it gives a list that the caller has",
        "py::setitem: it changes a list that the caller has",
        "prim::TupleConstruct: prim::ListArgument: it gives a list that the caller has",
    ]


SHARING = {
    "one_tensor_in_two_items": "a = [x * 1] * 2|for i in range(n): a[0].add_(1); a = [a[1] + 1, a[0] * 2]|return a",
    "one_tensor_in_two_variables": "h = c = x * 1|for i in range(n): h.add_(1); h, c = c + 1, h * 2|return h, c",
    "one_constant_in_two_items": "a = [torch.zeros(4, 4)] * 2|for i in range(n): a[i % 2] += x|return a",
    "an_item_from_its_transpose": "a = [x * 1, x * 2]|for i in range(n): a[i % 2] = a[0].T + 1|return torch.stack(a)",
    "a_history": "o, a = [], [x * 1, x * 2]|for i in range(n): o.append(a[0]); a[0] = a[0] + a[1]|return o",
    "one_item_kept_often": "o, a = [], [x * 1, x * 2]|for i in range(n): a[i // 9] = x + i; o.append(a[1])|return o",
    "a_popped_item_flipped": "a = [x * 1]|for i in range(n): a.append(a.pop().flip(0) + i)|return torch.stack(a)",
}
NATIVE_SHARING = {
    "one_list_twice": "a = b = [x * 1, x * 2]|for i in range(n): a[0] = a[1] + 1|return a, (b, [x * 3])",
    "two_equal_lists": "y = x * 1|return [y], [y]",
    "views_of_a_constant": "z = torch.arange(12).view(3, 4)|return z[1:, 2], x * 2, z.T, z, z, z.clone(), z[0, 0]",
}


@pytest.mark.parametrize("name", SHARING | NATIVE_SHARING)
def test_what_is_one_in_python_is_one_in_native_code(name):
    source = "\n    ".join(["def f(x, n: int):", *(SHARING | NATIVE_SHARING)[name].split("|")])
    native = agree_wholly(source, *((np.arange(16, dtype=np.float32).reshape(4, 4), n) for n in (5, 0, 1)))
    assert name in SHARING or "python" not in story(native)


def test_a_region_is_not_compiled_for_every_length_of_a_list_of_tuples():
    source = """
        def f(x, n: int):
            beam = [(x, 0.5)]
            for i in range(n):
                name = str(i)
                scores = torch.stack([each * score for each, score in beam]).sum(0)
                beam.append((scores + len(name), 0.25))
            return beam[-1][0]
    """
    native = agree(source, (np.ones(4), 12), stays_native=False)
    assert 0 < story(native).count("native  ") < 8


def test_a_list_that_grows_between_regions_is_not_read_at_each_pass(monkeypatch):
    source = """
        def f(x, n: int):
            outputs = []
            for i in range(n):
                x = (x + len(str(i))) % 7
                outputs.append(x * 2)
            return torch.stack(outputs)
    """
    native, looks = agree(source, (np.ones(4), 100), stays_native=False), []
    monkeypatch.setattr(dispatch, "kind_of", lambda value: looks.append(value) or signatures.kind_of(value))
    native(np.ones(4), 100)
    assert len(looks) < 10
