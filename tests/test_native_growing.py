"""Tensors that a loop extends: growing in place shows in no value, layout, write or shared memory."""

import numpy as np
import pytest
from native_programs import agree, agree_wholly, story

from opscript.codegen.native.lower import growing

rng = np.random.default_rng(0)


def numbers(*shape):
    return rng.integers(-9, 10, shape).astype(np.float32)


@pytest.fixture
def appends(monkeypatch):
    found, append = [], growing.append
    monkeypatch.setattr(growing, "append", lambda *arguments: found.append(None) or append(*arguments))
    return found


LOOPS = {
    "for": "for i in range(n):",
    "while": "i = -1\n    while i + 1 < n:\n        i += 1",
}
GROW = "k = torch.cat([k, x + i], 1)"
IN_PLACE = {
    "plain": f"{GROW}; t += k.sum()",
    "both_read": f"old = k; {GROW}; t += old.sum() * 2 + k[:, -1].sum()",
    "own_part": "k = torch.cat([k, x, k[:, -1:] * -1], 1); t += k.sum()",
    "uneven": "k = torch.cat([k, x.repeat(1, i % 3, 1)], 1); t += k.sum()",
    "product": f"{GROW}; t += (x @ k.transpose(1, 2)).sum()",
    "flattened": f"{GROW}; t += k.reshape(-1)[::3].sum()",
    "skips": f"if i % 3 == 1: continue\n{GROW}; t += k.sum()",
    "discards": "longer = torch.cat([k, x + i], 1); t += longer.sum()\nif i % 2: continue\nk = longer",
    "breaks": f"{GROW}\nif i == 20: break\nt += k.sum()",
    "keeps_the_old": f"other = k; {GROW}",
    "keeps_the_new": f"{GROW}; other = k",
    "inner_loop": f"{GROW}\nfor j in range(i % 3): t += k[:, j].sum()",
    "fails": f"{GROW}; t += k[0, 2 * i, 0]",
    "int_outgrows": f"x += 1; {GROW}; count *= 1000; t += k.sum()",
    "viewed_whole": f"{GROW}; t += k.view(-1)[::3].sum()",
}
COPIED = {
    "writes_the_new": f"old = k; {GROW}; k[:, :1] += 1; t += old.sum()",
    "writes_the_old": f"old = k; {GROW}; old.mul_(2); t += k.sum()",
    "keeps_a_view": f"{GROW}; other = k[:, 1:]",
    "returns": f"{GROW}\nif i == 20: return k, other, t, count",
    "slides": "k = torch.cat([k[:, 1:], x + i], 1); t += k.sum()",
    "slides_twice": "k = torch.cat([k[:, 1:], x + i], 1); other = k",
    "prepends": "k = torch.cat([x + i, k], 1)",
}


def program(loop, body):
    lines = ["def f(k, x, n: int):", "t, other, count = torch.zeros(()), x * 1, 1", loop]
    lines += [*(f"    {line}" for line in body.splitlines()), "return k, other, t, count"]
    return "\n    ".join(lines)


def calls():
    sizes = (3, 45), (3, 0), (3, 1), (3, 2), (0, 7), (30, 90)
    yield from ((numbers(2, past, 4), numbers(2, 1, 4), passes) for past, passes in sizes)
    yield numbers(4, 3, 2).T, numbers(2, 1, 4), 25


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("name", IN_PLACE | COPIED)
def test_a_loop_that_joins_agrees_with_the_interpreter(loop, name, appends):
    agree_wholly(program(LOOPS[loop], (IN_PLACE | COPIED)[name]), *calls())
    assert bool(appends) == (name in IN_PLACE)


@pytest.mark.parametrize("name", ["plain", "viewed_whole", "flattened", "slides"])
def test_it_stays_native(name):
    agree(program(LOOPS["for"], (IN_PLACE | COPIED)[name]), next(calls()))


@pytest.mark.parametrize("passes", range(6, 10))
def test_the_interpreter_takes_over_a_dense_tensor(passes):
    agree_wholly(program(LOOPS["for"], IN_PLACE["int_outgrows"]), (numbers(2, 3, 4), numbers(2, 1, 4), passes))


@pytest.mark.parametrize("dim", range(-1, 3))
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_each_dimension_grows_in_each_layout(dim, order, appends):
    source = f"""
        def f(k, n: int):
            x = k * 2
            for j in range(2):
                for i in range(n):
                    k = torch.cat([k, x - i], {dim})
                x = x + 1
            return k
    """
    agree_wholly(source, (numbers(2, 3, 4, 5).transpose(order), 12))
    assert appends


ATTENTION = "torch.nn.functional.scaled_dot_product_attention(x[:, None], keys, keys)"


@pytest.mark.parametrize(
    "use", ["k.softmax(1)", "k.log_softmax(1)", "k.logsumexp([0, 1]).exp()", "k.reshape(-1, 4)", ATTENTION]
)
def test_the_filled_part_of_the_callers_cache_is_read_natively_even_if_it_is_empty(use):
    source = f"""
        def f(cache, x, start: int, n: int):
            t = torch.zeros(())
            for i in range(start, start + n):
                cache[:, i] = x[:, 0] * i
                k = cache[:, :i]
                keys = k[:, None].expand(2, 3, -1, 4).reshape(2, 3, -1, 4)
                t = t + ({use}).sum()
            return t
    """
    agree(source, *((numbers(2, 20, 4) / 9, numbers(2, 1, 4) / 99, start, 9) for start in (4, 0)), tolerance=1e-4)


def test_a_reshaped_slice_that_outlives_its_pass_sees_the_next_write():
    source = """
        def f(cache, n: int):
            kept, t = torch.zeros(1), torch.zeros(())
            for i in range(n):
                cache[0] += 1
                t = t + kept.sum()
                kept = cache[:, :i + 1].reshape(-1)
            return t
    """
    assert "two names" in story(agree_wholly(source, (numbers(3, 4), 7)))
