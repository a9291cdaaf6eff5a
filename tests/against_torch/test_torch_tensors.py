"""Scripted functions among torch's own: its tensors in and out, its modes, and its compiler."""

import contextlib
import copy
import gc
import io
import os
import subprocess
import sys
import textwrap
import threading
import weakref
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from leaks import assert_no_leak
from torch import Tensor
from torch.testing import assert_close

import opscript

BACKENDS = ["native", "python", "interpreter"]
GAIN = torch.nn.Parameter(torch.full((3,), 2.0))
TOTAL = torch.zeros(3)


class Pair(NamedTuple):
    first: Tensor
    rest: list[Tensor]


@pytest.fixture(params=BACKENDS)
def script(request):
    return lambda function: opscript.script(function, backend=request.param)


def thrice(function, *arguments):
    """The first call converts in Python, and later ones in native code."""
    return [function(*arguments) for _ in range(3)]


def twice(x: Tensor):
    return x + x


def same(x: Tensor):
    return x


DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64, torch.bool, torch.int64]


@pytest.mark.parametrize("dtype", [*DTYPES, torch.uint8, torch.int16])
def test_tensors_come_back_as_torch_made_them(script, dtype):
    function, whole = script(twice), torch.arange(120).reshape(2, 3, 4, 5).to(dtype)
    last = whole.contiguous(memory_format=torch.channels_last)
    for x in (whole, last, whole[1, :, 1::2], whole[0, 0, 0, 1], whole[:0], whole[0, 0, 0].expand(3, 5)):
        for result in thrice(function, x):
            assert type(result) is Tensor
            assert_close(result, twice(x), check_stride=bool(x.numel()))


def test_an_argument_comes_back_as_itself(script):
    function = script(same)
    for x in (
        torch.ones(2),
        torch.ones(0),
        torch.ones(2).to(torch.float8_e5m2),
        torch.ones(2, dtype=torch.cfloat).conj(),
    ):
        assert all(result is x for result in thrice(function, x))
    with torch.no_grad():
        assert all(result is GAIN for result in thrice(function, GAIN))


def test_what_is_detached_needs_no_gradient(script):
    with torch.no_grad():
        results = thrice(script(lambda x: x.detach()), GAIN)
    assert all(not each.requires_grad and each.data_ptr() == GAIN.data_ptr() for each in results)


def test_what_torch_gives_back_unchanged_is_the_argument(script):
    def unchanged(x: Tensor):
        return x.mul_(1), x.contiguous(), x.float(), x.copy_(x + 1), x.zero_(), torch.add(x, 1, out=x), x.clamp_(0, 1)

    x = torch.ones(2, 3)
    assert all(each is x for results in thrice(script(unchanged), x) for each in results)


def test_eager_operators_give_tensors_too():
    x, y = torch.ones(2), torch.ones(2)
    assert_close(opscript.max(opscript.stack([x, y]), dim=0).values, x)
    assert opscript.ops.aten.add_(x, y) is x and (x._version, y._version) == (1, 0)
    assert opscript.add(y, 1, out=x) is x and (x._version, y._version) == (2, 0)
    torch.manual_seed(0)
    noise = opscript.rand_like(x)
    assert_close(noise, torch.rand(2, generator=torch.manual_seed(0)))
    with pytest.raises(TypeError, match="needs a gradient"):
        opscript.relu(GAIN)


def test_views_share_memory_and_versions(script):
    def views(x: Tensor):
        y = x + 1
        return x[1:].t(), y, y[0], y

    x = torch.arange(12.0).reshape(4, 3)[1:]
    for of_x, y, row, again in thrice(script(views), x):
        assert again is y and of_x.is_set_to(x[1:].t()) and row.is_set_to(y[0])
        before = x._version, y._version
        of_x.add_(0), row.add_(0)
        assert (x._version, y._version) == (before[0] + 1, before[1] + 1)


def test_lazy_negation_and_conjugation_are_read_and_written(script):
    def bump(x: Tensor):
        x += 1

    z = torch.tensor([1 + 2j])
    assert [each.item() for each in thrice(script(twice), z.conj().imag)] == [-4] * 3
    assert script(twice)(z.conj()).item() == 2 - 4j
    thrice(script(bump), z.conj().imag)
    assert z.item() == 1 - 1j


def test_tensors_inside_containers(script):
    def shuffle(pair: Pair, table: dict[str, Tensor], anything: Any):
        table["new"] = pair.first + pair.rest[0]
        return Pair(table["old"], [pair.first * 2]), anything

    x, table = torch.ones(2), {"old": torch.zeros(2)}
    for pair, anything in thrice(script(shuffle), Pair(x, [x]), table, [(x, 1)]):
        assert pair.first is table["old"] and anything[0][0] is x
        assert_close([pair.rest[0], table["new"]], [x * 2, x * 2])


def test_lists_keep_their_identity_and_show_changes(script):
    def first(xs: list[Tensor], y: Tensor | None = None):
        return xs, xs[0] is y, torch.stack(xs).max(0)

    def grow(xs: list[Tensor]):
        xs.append(xs[0] + 1)

    xs, function = [torch.ones(2), torch.zeros(2)], script(first)
    for found, is_same, best in thrice(function, xs, xs[0]):
        assert found is xs and is_same and type(best.indices) is Tensor
    assert function(xs=xs, y=xs[0])[1]
    thrice(script(grow), xs)
    assert [type(each) for each in xs] == [Tensor] * 5


def _scale_(x: Tensor, inplace: bool):
    return x.mul_(2) if inplace else x * 2


def through_a_view(x: Tensor, y: Tensor):
    x.view(-1)[1:] = y.sum()


def through_a_helper(x: Tensor, y: Tensor):
    return _scale_(x, True) + _scale_(y, False)


def through_a_list(x: Tensor, y: Tensor):
    held, others = [x * 1], [y]
    held.append(x)
    others.append(y)
    for each in held:
        each.add_(others[1])


def through_a_loop(x: Tensor, y: Tensor):
    total = x
    for row in y:
        total += row
    return y.clone().relu_()


def through_out(x: Tensor, y: Tensor):
    torch.add(y, 1, out=x)


@pytest.mark.parametrize("function", [through_a_view, through_a_helper, through_a_list, through_a_loop, through_out])
def test_only_what_is_written_gets_a_new_version(script, function):
    scripted = script(function)
    for _ in range(3):
        scripted(x := torch.ones(3), y := torch.ones(3))
        assert x._version > 0 and y._version == 0
    scripted(y=(y := torch.ones(3)), x=(x := torch.ones(3)))
    assert x._version > 0 and y._version == 0


def test_tensors_made_in_inference_mode_can_be_written(script):
    with torch.inference_mode():
        thrice(script(through_out), x := torch.ones(3), torch.ones(3))
    assert x.tolist() == [2, 2, 2]


def test_a_gradient_is_never_dropped(script):
    plain, scaled = script(twice), script(lambda x: x * GAIN)
    with torch.no_grad():
        thrice(plain, GAIN), thrice(scaled, torch.ones(3))
    for call in (lambda: plain(GAIN), lambda: plain(GAIN * 1), lambda: scaled(torch.ones(3))):
        assert torch.autograd.grad(call().sum(), GAIN)[0].min() >= 1
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward mode"):
        plain(torch.autograd.forward_ad.make_dual(torch.ones(3), torch.ones(3)))
    assert thrice(script(lambda x: x.numel()), GAIN) == [3] * 3
    assert scaled(np.ones(3, "f")).tolist() == [2, 2, 2]


def test_a_default_keeps_its_gradient_too(script):
    def scaled(x: Tensor, gain: Tensor = GAIN):
        return x * gain

    function = script(scaled)
    with torch.no_grad():
        assert_close(thrice(function, torch.ones(3)), [GAIN] * 3)
    assert torch.autograd.grad(function(torch.ones(3)).sum(), GAIN)[0].tolist() == [1, 1, 1]


@torch.jit.ignore
def in_torch(x: Tensor) -> Tensor:
    return x * GAIN + torch.rand(3)


def noisy(x: Tensor):
    return in_torch(x + torch.rand(3)) + torch.randn(3)


def test_ignored_functions_keep_their_gradients_and_their_turn_at_the_generator(script):
    with pytest.raises(TypeError, match=r"in_torch.*needs a gradient"):
        script(noisy)(torch.ones(3))
    with torch.no_grad():
        torch.manual_seed(1)
        got = script(noisy)(torch.ones(3))
        torch.manual_seed(1)
        assert_close(got, noisy(torch.ones(3)))


def test_a_global_tensor_is_shared(script):
    def accumulate(x: Tensor):
        return TOTAL.add_(x)

    function, before = script(accumulate), TOTAL.zero_()._version
    assert all(result is TOTAL for result in thrice(function, torch.ones(3)))
    thrice(function, np.ones(3, "f"))
    assert TOTAL.tolist() == [6, 6, 6] and TOTAL._version == before + 6
    assert all(type(each) is Tensor for each in thrice(script(lambda: TOTAL + 1)))


def test_random_numbers_come_from_torchs_generator(script):
    def draw(x: Tensor, source: torch.Generator):
        return torch.rand_like(x), torch.randn(3), torch.randint(9, [700]), torch.rand(2, generator=source)

    outcomes = []
    for function in (draw, script(draw)):
        torch.manual_seed(3)
        source = torch.Generator().manual_seed(4)
        outcomes.append([thrice(function, torch.ones(5), source), torch.randn(3), torch.rand(2, generator=source)])
    assert_close(*outcomes)


def test_threads_never_draw_the_same_numbers():
    function, found = opscript.script(lambda x: torch.rand_like(x)), []
    work = lambda: found.extend(function(torch.ones(1, dtype=torch.float64)).item() for _ in range(200))  # noqa: E731
    threads = [threading.Thread(target=work) for _ in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert len(set(found)) == 600


def test_modes_that_would_change_the_result_are_refused(script):
    product, x = script(lambda x: x @ x), torch.ones(2, 2)
    thrice(product, x)
    with torch.autocast("cpu"):
        assert_close(thrice(script(twice), x), [x + x] * 3)
        with pytest.raises(RuntimeError, match="autocast"):
            product(x)
    with pytest.raises(RuntimeError, match="traces"):
        torch.jit.trace(lambda x: product(x), x)
    with pytest.raises(RuntimeError, match="traces"):
        torch.fx.experimental.proxy_tensor.make_fx(lambda x: product(x))(x)
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.raises(RuntimeError, match="default dtype"):
            product(x)
    finally:
        torch.set_default_dtype(torch.float32)


def test_tensors_without_plain_memory_are_refused():
    function = opscript.script(twice)
    thrice(function, torch.ones(2))
    odd = [torch.ones(2, device="meta"), torch.ones(2).to_sparse(), torch.ones(2).to_mkldnn()]
    odd += [
        torch.nested.nested_tensor([torch.ones(2)]),
        torch.ones(2, dtype=torch.complex32),
        torch._efficientzerotensor(2),
    ]
    for x in odd:
        with pytest.raises(TypeError, match="argument 'x' cannot be used"):
            function(x)
    with pytest.raises(TypeError, match="argument 'x' cannot be used"):
        torch.vmap(lambda x: function(x))(torch.ones(2, 2))


def test_memory_lives_as_long_as_it_is_used_and_no_longer():
    function, x = opscript.script(twice), torch.ones(1000)
    results, alive = thrice(function, x), weakref.ref(x)
    x.resize_(5000)
    del x, function
    gc.collect()
    assert alive() is None and [each.sum() for each in results] == [2000] * 3


def test_dtypes_go_in_and_come_out(script):
    def cast(x: Tensor, dtype: torch.dtype):
        return x.to(dtype), x.dtype

    for y, dtype in thrice(script(cast), torch.ones(2), torch.bfloat16):
        assert y.dtype is torch.bfloat16 and dtype is torch.float32


def test_a_loaded_model_gives_tensors_and_keeps_its_weights():
    class Model(torch.nn.Linear):
        def forward(self, x):
            return x @ self.weight, self.bias

    model, x = Model(3, 3).requires_grad_(False), torch.randn(2, 3)
    torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    loaded = opscript.load(io.BytesIO(file.getvalue()))
    for _ in range(3):
        assert_close(got := loaded(x), model(x))
        got[1].zero_()


def test_bfloat16_crosses_dlpack_both_ways():
    ours = opscript.ones(2, dtype=opscript.bfloat16)
    torch.from_dlpack(ours).add_(1)
    assert opscript.from_dlpack(torch.ones(2).bfloat16() * 2).equal(ours)


@pytest.mark.parametrize("is_warm", [False, True])
def test_torch_compile_steps_around_a_scripted_function(script, is_warm):
    function = script(twice)
    if is_warm:
        thrice(function, torch.ones(2))
    torch.compiler.reset()
    step = torch.compile(lambda x: (x + function(x.sin())).cos(), backend="eager")
    for x in (torch.ones(2), torch.ones(2), torch.ones(3, 1)):
        assert_close(step(x), (x + twice(x.sin())).cos())


def test_warm_calls_are_converted_in_native_code(monkeypatch):
    from opscript.jit.runtime import conversion

    def mixed(xs: list[Tensor], pair: tuple[Tensor, int], y: Tensor | None = None):
        xs[0].add_(1)
        return torch.stack(xs).max(0), [pair[0][1:], torch.dropout(xs[1], 0.5, False) * pair[1]], {"y": y}

    function, arguments = opscript.script(mixed), ([torch.ones(2), torch.ones(2)], (torch.ones(3), 2))
    function(*arguments)
    monkeypatch.delattr(conversion.Marshaller, "call")
    assert_close(
        function(*copy.deepcopy(arguments), arguments[0][0]), mixed(*copy.deepcopy(arguments), arguments[0][0])
    )


def test_calls_leak_nothing():
    def pick(xs: list[Tensor], index: int):
        xs[0][index] += 1
        return xs[1], (xs[0] * 2).max(0), xs[0][1:] if index else xs[0] + 1

    function, xs = opscript.script(pick), [torch.ones(3), torch.ones(3)]

    def calls():
        for index, last in [(0, xs[1]), (1, xs[1]), (9, xs[1]), (0, GAIN)] * 200:
            with contextlib.suppress(IndexError, TypeError):
                function([xs[0], last], index)

    assert_no_leak(calls, *xs, GAIN, np.dtype("f"))


def test_an_argument_that_is_kept_keeps_its_memory():
    kept = [np.zeros(1, "f")]
    function = opscript.script(lambda x: kept.append(x))
    for _ in range(3):
        function(x := torch.ones(1 << 20))
        x.data = torch.zeros(1)
    assert [each.sum() for each in kept[1:]] == [1 << 20] * 3


def run(program):
    environment = {key: value for key, value in os.environ.items() if not key.endswith("_NUM_THREADS")}
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True, env=environment, timeout=120)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_torchs_threads_do_the_work_and_a_forked_child_does_not_wait_for_them():
    run("""
        import os, signal, torch, opscript
        torch.set_num_threads(2)
        f, x = opscript.CompilationUnit("def f(x): return x.tanh() * x").f, torch.rand(1 << 20)
        want, threads = x.tanh() * x, len(os.listdir("/proc/self/task"))
        assert all(torch.allclose(f(x), want) for _ in range(5)) and len(os.listdir("/proc/self/task")) == threads
        first = f(x).numpy()
        if os.fork() == 0:
            signal.alarm(30)
            os._exit(int((f(x).numpy() != first).any()))
        assert os.wait()[1] == 0
    """)


def test_torch_may_be_imported_after_a_function_has_run():
    run("""
        import numpy as np, opscript
        unit = opscript.CompilationUnit("def f(x): return x * 2\\ndef g(x): return x[5]")
        unit.f(np.ones(2, "f"))
        import torch
        step = torch.compile(lambda x: unit.f(x.sin()) + unit.g(x), backend="eager")
        for x in [torch.ones(6)] * 3:
            assert torch.allclose(step(x), x.sin() * 2 + 1)
    """)


@pytest.mark.parametrize("call", ["list(map(f, [x]))", "sorted([x], key=f)", "max([x], key=f)", "list(filter(f, [x]))"])
def test_a_write_by_a_function_that_a_builtin_calls_bumps_the_version(call):
    source = f"def g(x: Tensor, y: Tensor):\n    f = lambda t: float(t.add_(1).sum())\n    {call}"
    x, y = torch.zeros(2), torch.zeros(2)
    opscript.CompilationUnit(source).g(x, y)
    assert x.tolist() == [1, 1] and x._version > 0 and y._version == 0
