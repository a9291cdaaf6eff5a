"""The function that CPython calls: check the arguments, run the plan, box the results, clean up."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from opscript.codegen.native.emit.body import Body
from opscript.codegen.native.emit.frame import Device, Frame
from opscript.codegen.native.hosts.cpython import api as py
from opscript.codegen.native.hosts.cpython.arguments import Arguments
from opscript.codegen.native.hosts.cpython.context import DEFAULTS, ON_FAILURE, ON_MISMATCH
from opscript.codegen.native.hosts.cpython.host import PythonHost
from opscript.codegen.native.llvm import NULL, UNLIKELY, Function, Module, Val
from opscript.codegen.native.plan import Plan
from opscript.codegen.native.signature import Spec
from opscript.errors import OutOfMemory

D = TypeVar("D", bound=Device)
H = TypeVar("H", bound=PythonHost)


def emit_module(
    plan: Plan,
    specs: Sequence[Spec],
    make_device: Callable[[Frame, H], D],
    make_host: Callable[[Frame, Val], H],
) -> tuple[Module, list[object], D]:
    """A module whose `entry` is a METH_FASTCALL | METH_KEYWORDS function, the list that must be its `self`, and the
    device that it runs on."""
    f = Function(Module(), "ptr")
    context, vector, count, keywords = map(f.parameter, ("ptr", "ptr", "i64", "ptr"))
    frame = Frame(f)
    host = make_host(frame, context)
    objects, device = host.objects, make_device(frame, host)
    passed_on = f.variable(NULL)

    arguments = Arguments(plan, frame, objects, host.run_in_python)
    arguments.expect(f.binary("and", f.compare("ule", count, len(specs)), f.compare("eq", keywords, NULL)))
    defaults = f.offset(objects.context_item(DEFAULTS), py.TUPLE_ITEMS)
    values = (
        f.load("ptr", f.select(f.compare("ugt", count, at), vector, defaults), 8 * at) for at in range(len(specs))
    )
    arguments.receive(values, specs, device)
    Body(frame, host, device).run(plan.steps)

    for label, position in ((host.run_in_python, ON_FAILURE), (arguments.mismatch, ON_MISMATCH)):
        f.place(label)
        passed_on.set(objects.context_item(position))
        f.jump(host.leave)
    host.place_failures()
    f.place(frame.out_of_memory)
    host.hold_gil()
    complaint = objects.constant(OutOfMemory), objects.constant("there is not enough memory for a tensor")
    f.call("void", "PyErr_SetObject", *complaint)
    f.place(objects.error)
    f.place(host.leave)
    host.hold_gil()
    device.close()
    objects.drop_all()
    with f.when(f.compare("ne", passed_on.get(), NULL), UNLIKELY):
        f.store(f.call("ptr", "PyObject_Vectorcall", passed_on.get(), vector, count, keywords), host.result)
    f.do(f"ret {f.load('ptr', host.result)}")
    f.module.add(f, "entry")
    return f.module, objects.constants, device
