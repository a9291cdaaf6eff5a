"""Lists whose tensors differ in the dimension along which `cat` joins them."""

import numpy as np
import pytest
from native_programs import agree, agree_wholly, script, story

import opscript

rng = np.random.default_rng(0)


def numbers(*shape):
    return rng.integers(-9, 10, shape).astype(np.float32)


CHUNKED = """
    def f(x, n: int):
        out = []
        for i in range(0, x.size({dim}), n):
            out.append(x.narrow({dim}, i, min(n, x.size({dim}) - i)) * 2 + i)
        return torch.cat(out, {dim})
"""


@pytest.mark.parametrize("dim", [0, 1, 2, -1])
def test_a_last_chunk_may_be_shorter(dim):
    calls = [(numbers(*shape), n) for shape in [(11, 13, 17), (40, 37, 35), (5, 1, 9)] for n in (3, 4, 50)]
    assert "python" not in story(agree_wholly(CHUNKED.format(dim=dim), *calls))


COLLECTED = """
    def f(x, lengths: List[int]):
        out = {start}
        t = torch.zeros(())
        for n in lengths:
            {body}
        return {result}, t
"""
APPEND, JOIN = "out.append(x[:, :n] + n)", "torch.cat(out, 1)"
LENGTHS = [[3, 1, 4], [0, 2, 0, 5], [0, 0], [], [2], list(range(6)) * 50]
NATIVE = {
    "plain": ("[]", APPEND, JOIN),
    "begun": ("[x, x[:, :1]]", APPEND, JOIN),
    "ended": ("[]", APPEND, f"(out.append(x[:, :2]), {JOIN})[1]"),
    "twice_a_pass": ("[]", f"{APPEND}; out.append(x.flip(0)[:, n:])", JOIN),
    "sometimes": ("[]", f"if n % 2: {APPEND}", JOIN),
    "counted": ("[]", f"{APPEND}; t += len(out)", f"{JOIN} if len(out) > 0 else x + 1"),
    "joined_each_pass": ("[]", f"{APPEND}; t += {JOIN}.sum()", JOIN),
    "appends_its_own_end": ("[x]", f"out.append({JOIN}[:, -n - 1 :].flip(1))", JOIN),
    "written_after_joining": ("[x * 2]", f"{APPEND}; t += {JOIN}.mul_(0).sum()", JOIN),
    "masked": ("[]", "out.append(x[x > n])", "torch.cat(out)"),
}
ANYHOW = {
    "written_after_appending": ("[]", "piece = x[:, :n] + 1; out.append(piece); piece += 5", JOIN),
    "views_of_what_changes": ("[]", "out.append(x[:, :n]); x += 1", JOIN),
    "read_too": ("[]", f"{APPEND}; t += out[0].sum()", JOIN),
    "popped": ("[x]", f"{APPEND}\n            if n == 1: t += out.pop().sum()", JOIN),
    "returned_too": ("[]", APPEND, f"{JOIN}, out"),
    "joined_two_ways": ("[]", APPEND, f"{JOIN}, torch.cat(out)"),
    "other_sizes_differ": ("[]", "out.append(x[:n, :n])", JOIN),
    "dtypes_differ": ("[x.double()]", APPEND, JOIN),
}


@pytest.mark.parametrize("name", [*NATIVE, *ANYHOW])
def test_pieces_of_any_lengths(name):
    start, body, result = (NATIVE | ANYHOW)[name]
    source, x = COLLECTED.format(start=start, body=body, result=result), numbers(3, 5)
    agree(source, *((x, lengths) for lengths in [[2] * 80, *LENGTHS]), stays_native=False)
    agree(source, (x, LENGTHS[-1]), (x, LENGTHS[0]), stays_native=name in NATIVE)


def test_like_tensors_that_are_also_read_stay_native():
    source = COLLECTED.format(start="[]", body=f"{APPEND}; t += out[-1].sum()", result=JOIN)
    agree(source, (numbers(3, 5), [2] * 80), (numbers(3, 5), [4] * 9))


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("lengths", [[2, 0, 3, 1] * 20, [0] * 80])
@pytest.mark.parametrize("shift", [0, 30, 62])
def test_the_interpreter_goes_on_with_the_pieces_so_far(dim, lengths, shift):
    source = f"""
        def f(x, seen, lengths: List[int], large: int):
            out = []
            for n in lengths:
                seen += 1
                large = large * 2**20
                out.append(x.narrow({dim}, 0, n) + n)
            return torch.cat(out, {dim}), len(out), large
    """
    native = agree(source, (numbers(3, 4), numbers(1), lengths, 1 << shift), stays_native=False)
    assert "the rest of the call" in story(native)


@pytest.mark.parametrize(("join", "error"), [("cat", ValueError), ("stack", RuntimeError)])
@pytest.mark.parametrize("piece", ["x + 1", "x[:n]"])
def test_joining_nothing_raises_as_in_torch(join, error, piece):
    function = script(f"""
        def f(x, n: int):
            out = []
            while n > 0:
                out.append({piece})
                n -= 1
            return torch.{join}(out)
    """)
    function(numbers(3), 1)
    with pytest.raises(error, match="no tensors to join"):
        function(numbers(3), 0)


def test_a_cache_may_grow_by_pieces():
    source = """
        def f(x, n: int):
            cache = x
            for i in range(n):
                parts = [cache]
                for j in range(i):
                    parts.append(x[: j % 3] + i)
                cache = torch.cat(parts)
            return cache
    """
    agree(source, (numbers(2, 3), 1), (numbers(2, 3), 12))


def test_explain_names_a_list_of_unlike_tensors():
    function, x = script(COLLECTED.format(start="[]", body=APPEND, result="out")), numbers(3, 5)
    for _ in range(2):  # the second comes from the cache
        told = function.explain(x, [1, 2] * 40)
        assert ":6:9: the whole call, because the tensors of a list differ in shape" in told
    assert "python" not in function.explain(x, [2] * 80)


def test_chunks_are_scheduled_for_their_usual_size():
    kernels = str(script(CHUNKED.format(dim=0)).profile(numbers(700, 1), 128))
    assert "map 128" in kernels and "map -" not in kernels


def concatenated(x, n):
    return np.concatenate([x[:, :k] * k for k in range(n)], axis=-1)


def side_by_side(x, n):
    return np.hstack([x[0, :k] * k for k in range(n)])


def blocks(x, n):
    return np.vstack([x[:k] * k for k in range(n)])


def rows(x, n):
    return np.vstack([x[0] * k for k in range(n)])


def wide_blocks(x, n):
    return np.hstack([x[:, :k] * k for k in range(n)])


@pytest.mark.parametrize("function", [concatenated, side_by_side, blocks, rows, wide_blocks])
def test_numpy_joins_pieces(function):
    scripted, x = opscript.script(function), numbers(4, 6)
    for n in (40, 1, 7):
        np.testing.assert_array_equal(scripted(x, n), function(x, n), strict=True)
    assert "python" not in scripted.explain(x, 40) or function is wide_blocks
    with pytest.raises(ValueError, match="at least one array"):
        scripted(x, 0)
