"""One version of a function, as C calls it: `int f(call, arguments, results, state)`, boxed as any kernel is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opscript.codegen.native.emit import dlpack
from opscript.codegen.native.emit.body import Body
from opscript.codegen.native.emit.frame import Device, Frame, Host
from opscript.codegen.native.hosts.c import state
from opscript.codegen.native.hosts.c.arguments import Arguments
from opscript.codegen.native.hosts.c.host import CHost, Library, Message
from opscript.codegen.native.hosts.c.results import Results
from opscript.codegen.native.llvm import NULL, Function, Module
from opscript.codegen.native.plan import Failure, Plan
from opscript.codegen.native.signature import Spec
from opscript.schema import FunctionSchema


class Entry(NamedTuple):
    symbol: str
    otherwise: str | None  # the version that gets the calls which this one does not fit
    schema: FunctionSchema
    arguments: Sequence[Spec]  # one for each of the schema's
    state: Sequence[Spec]  # the plan takes these after the arguments
    describe: Callable[[Failure], Message]


def emit_module(plan: Plan, entry: Entry, library: Library, make_device: Callable[[Frame, Host], Device]) -> Module:
    f = Function(Module(), "i32")
    parameters = call, values, places, handle = [f.parameter("ptr") for _ in range(4)]
    frame, name = Frame(f), entry.schema.name
    results = Results(plan, frame, call, places, handle, [item.type for item in entry.schema.returns])
    host = CHost(frame, call, library, results, entry.describe)
    device = make_device(frame, host)

    arguments = Arguments(plan, frame, host, name)
    for position, (argument, spec) in enumerate(zip(entry.schema.arguments, entry.arguments)):
        arguments.receive(argument.name, argument.type, spec, f.load("ptr", values, 8 * position))
    if entry.state:
        arguments.require(f.compare("ne", handle, NULL), ["the state is NULL"])
    results.state = [arguments.receive_state(spec, state.slot(f, handle, at)) for at, spec in enumerate(entry.state)]
    arguments.settle(device)
    Body(frame, host, device).run(plan.steps)

    f.place(arguments.mismatch)
    if entry.otherwise:
        f.finish(f"ret {f.call('i32', entry.otherwise, *parameters)}")
    host.complain([f"{name}: these sizes or numbers are wrong, or the library was not built for them"])
    f.place(frame.out_of_memory)
    host.complain([f"{name}: there is not enough memory"])
    f.place(host.leave)
    device.close()
    dlpack.free_allocations(f, results.private_call)
    f.do(f"ret {host.status.get()}")
    f.module.add(f, entry.symbol)
    return f.module
