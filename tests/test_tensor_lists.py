"""Lists of tensors as arguments of native code: any length, with the aliasing and the writes that Python has."""

import numpy as np
import pytest

import opscript
from opscript.jit.runtime.native import dispatcher_for

LENGTHS = (2, 3, 1, 7, 40, 64)


def scripted(body, backend="native"):
    source = "def f(xs: list[Tensor], ys: list[Tensor], w: Tensor):\n " + body.replace("\n", "\n ")
    return opscript.CompilationUnit(source, backend=backend).f


def arguments(length, shape=(2, 3)):
    random = np.random.default_rng(length)
    xs, ys = ([random.integers(9, size=shape).astype("f") for _ in range(length)] for _ in range(2))
    return xs, ys, np.full(shape, 2, "f")


def agree(native, reference, make):
    given, expected = make(), make()
    np.testing.assert_equal((native(*given), given), (reference(*expected), expected))


ANY_LENGTH = [
    "t = w\nfor x in xs:\n t = t * 0.5 + x\nreturn t",
    "t = xs[0] * 1\nfor x in xs[1:]:\n t = torch.maximum(t, x)\nreturn t, xs[-1] + len(xs)",
    "return [x * y + i for i, (x, y) in enumerate(zip(xs, ys))]",
    "return torch.stack(xs), torch.stack(xs, -1), torch.cat(xs), torch.cat(ys, 1) + 1",
    "return sum(xs) + w, xs[0], ys[-1].t()",
    "for x, y in zip(xs, ys):\n x.sub_(y * w)\nreturn w",
    "for i in range(len(xs)):\n w.add_(xs[i].sum() * ys[i].size(0))\nreturn w",
    "for x in xs:\n w.add_((x @ x.t()).sum())\nreturn w",
    "for x in reversed(xs[:-1]):\n w.mul_(0.5).add_(x)\nreturn w",
]


@pytest.mark.parametrize("body", ANY_LENGTH)
def test_any_length_costs_two_compilations(body):
    reference = scripted(body, "interpreter")
    native = dispatcher_for(reference.graph)
    for length in LENGTHS:
        agree(native, reference, lambda: arguments(length))  # noqa: B023
    assert (len(native.versions), native.splits) == (2, {})
    for length, shape in [(300, (2, 3)), (5, (4, 5)), (9, (6, 2)), (0, (2, 3))]:
        if length or "zip" in body:
            agree(native, reference, lambda: arguments(length, shape))  # noqa: B023
    assert len(native.versions) <= 5 and not native.splits


def test_code_that_needs_the_length_still_gets_a_version_for_it():
    reference = scripted("for x in xs:\n x.add_(xs[0])\nreturn xs + ys", "interpreter")
    native = dispatcher_for(reference.graph)
    for length in (2, 3, 4):
        agree(native, reference, lambda: arguments(length))  # noqa: B023
    assert (len(native.versions), native.splits) == (3, {})


def test_a_call_with_a_wrong_length_does_not_keep_others_from_native_code():
    native = dispatcher_for(scripted("a, b = xs\nreturn a + b", "interpreter").graph)
    with pytest.raises(ValueError, match="unpack"):
        native(*arguments(3))
    native(*arguments(2))
    assert (len(native.versions), native.splits) == (1, {})


def shared(change):
    xs, ys, w = arguments(5)
    return change(xs, ys, w)


@pytest.mark.parametrize("body", ANY_LENGTH[5:])
def test_arguments_that_share_memory_or_are_unlike(body):
    native, reference = scripted(body), scripted(body, "interpreter")
    for length in (2, 3):
        native(*arguments(length))
    for change in [
        lambda xs, ys, w: ([xs[0]] * 5, ys, w),
        lambda xs, ys, w: (xs, xs, w),
        lambda xs, ys, w: (xs, xs[::-1], w),
        lambda xs, ys, w: (xs, ys, xs[3]),
        lambda xs, ys, w: (xs, [*ys[:4], ys[4][0]], w),
        lambda xs, ys, w: ([*xs[:4], xs[4].astype("d")], ys, w),
        lambda xs, ys, w: ([*xs[:4], np.asfortranarray(xs[4])], ys, w),
    ]:
        agree(native, reference, lambda: shared(change))  # noqa: B023


def test_an_item_comes_back_as_itself_and_a_read_only_one_is_not_written():
    f, g = scripted("return xs[-1], xs[0][1]"), scripted("for x in xs:\n x.zero_()\nreturn w")
    for length in (2, 3, 4):
        xs, ys, w = arguments(length)
        last, row = f(xs, ys, w)
        assert last is xs[-1] and np.shares_memory(row, xs[0])
        g(xs, ys, w)
    xs, ys, w = arguments(4)
    xs[2].flags.writeable = False
    with pytest.raises((RuntimeError, ValueError)):
        g(xs, ys, w)
    assert not xs[1].any() and xs[2].any()


def test_a_failure_keeps_the_writes_before_it():
    f = scripted("for i, x in enumerate(xs):\n x.add_(ys[i + 1])\nreturn w")
    for length in (2, 3, 6):
        (xs, ys, w), (before, _, _) = arguments(length), arguments(length)
        with pytest.raises(IndexError):
            f(xs, ys, w)
        np.testing.assert_equal(xs, [*(x + y for x, y in zip(before, ys[1:])), before[-1]])


def test_an_int_that_overflows_after_a_write_goes_on_in_python():
    body = "n = 1\nfor x in xs:\n x.add_(1)\n n *= 1000\nreturn n"
    native, reference = scripted(body), scripted(body, "interpreter")
    for length in (2, 3, 12):
        agree(native, reference, lambda: arguments(length))  # noqa: B023
