"""Reading and assigning variables."""

from __future__ import annotations

import builtins
from typing import TYPE_CHECKING

from opscript.errors import did_you_mean
from opscript.ir import Exit, Kind, Value
from opscript.jit.frontend import coercion, dialects, flow, modules, narrowing, python_objects
from opscript.jit.frontend.environment import MAY_BE_UNSET, InCell, Path, Unset
from opscript.jit.frontend.inference import could_hold, is_generic, unify_growing, widen
from opscript.jit.frontend.items import Item
from opscript.jit.frontend.scopes import Scope, Variable
from opscript.jit.frontend.session import Site
from opscript.types import NEVER, NONE, GenericType, TensorType, TupleType, contains, is_assignable, is_subtype, list_of

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder


def open_scope(b: FunctionBuilder, scope: Scope) -> None:
    """Give a cell to each variable that needs one. Parameters already have their values."""
    b.scope, notes = scope, b.session.notes
    for name, variable in scope.variables.items():
        if name in scope.shared or ("cell", variable) in notes:
            key, initial = (b.instance.key, b.round, variable), b.env.get(variable)
            cell = b.emit(Kind.LIST_CONSTRUCT, (), notes.get(key, list_of(NEVER)))
            cell.name, b.session.sites[cell], b.env.entries[variable] = name, Site(key, is_free=True), InCell(cell)
            if initial is not None:
                store(b, name, initial)
        elif ("unset is None", variable) in notes:
            b.env.entries[variable] = b.constant(None)


def load(b: FunctionBuilder, name: str) -> Item:
    if (variable := b.scope.find(name)) is None:
        return _load_global(b, name)
    entry = flow.settled(b.env.get(variable), b.env)
    if isinstance(entry, Value):
        if entry.type is NEVER:
            b.jump(Exit.UNREACHABLE)
        if ("unset is None", variable) in b.session.notes:
            message = f"cannot access local variable '{name}' where it is not associated with a value"
            flow.branch(b, narrowing.is_none(b, b.narrow(entry)), lambda: b.fail(UnboundLocalError, message))
        return b.narrow(entry)
    if isinstance(entry, InCell):
        return b.recall(Path(entry.cell, f"cell {name}"), b.operator("py::load", entry.cell))
    if entry is None:
        raise b.error(f"'{name}' may be unset here", f"assign '{name}' before this point")
    if isinstance(entry, Unset):
        if entry.problem == MAY_BE_UNSET and dialects.uses_numpy(b.definition):
            # NumPy's programs often read what a loop has left. Unlike a cell, None can stay in native code.
            b.session.note(("unset is None", variable), True)
        elif entry.problem == MAY_BE_UNSET and (b.conditions or (b.is_helper and entry.value is not None)):
            # The conditions that lead here may well imply an assignment. A cell tells at run time.
            b.session.note(("cell", variable), True)
        raise b.error(f"'{name}' {entry.problem}", entry.help)
    static: Item = entry
    return static


def _load_global(b: FunctionBuilder, name: str) -> Item:
    try:
        found = b.definition.resolve(name)
    except KeyError:
        known = [*b.scope.variables, *(b.definition.globals or ()), *vars(builtins)]
        raise b.error(f"'{name}' is not defined", did_you_mean(name, known)) from None
    return python_objects.lift(b, found, name)


def store(b: FunctionBuilder, name: str, item: Item) -> None:
    if (variable := b.scope.find(name)) is None:
        raise b.unsupported(f"a script cannot assign the global '{name}'", "keep the value in a global list or dict")
    if (
        isinstance(item, Value)
        and isinstance(item.type, TensorType)
        and is_generic(b.declared.get(variable, NONE), "List")
    ):
        del b.declared[variable]  # as in `rows = cat(rows)`: the name is given to something else
    if variable in b.declared and not modules.is_live(item):  # a module is what it is, whatever interface is declared
        declared = b.declared[variable]
        item = b.value(item, declared)
        is_compound = contains(item.type, lambda part: isinstance(part, GenericType | TupleType))
        if is_compound or not coercion.is_near(item.type, declared) or could_hold(item.type, declared):
            item = b.coerce(item, declared, f"'{name}'")
    if ("unset is None", variable) in b.session.notes and (not isinstance(item, Value) or is_subtype(NONE, item.type)):
        b.session.note(("cell", variable), True)
    if isinstance(item, Value) and not item.name:
        item.name = name
    if isinstance(entry := b.env.get(variable), InCell):
        _store_in_cell(b, name, entry.cell, b.value(item))
        return
    b.env.entries[variable] = item
    for mirrors in b.mirrors:
        if cell := mirrors.get(variable):
            value = b.value(item)
            cell.type = list_of(unify_growing([*cell.type.children, value.type]))
            b.session.sources[cell].append(value)
            b.add("py::store", [cell, value])


def _store_in_cell(b: FunctionBuilder, name: str, cell: Value, value: Value) -> None:
    (held,) = cell.type.children
    if not is_assignable(value.type, held) and not widen(b.session, value, held):
        widen(b.session, cell, list_of(unify_growing([held, value.type])))
    b.add("py::store", [cell, value])
    b.forget(f"cell {name}")
    b.record(Path(cell, f"cell {name}"), value)


def delete(b: FunctionBuilder, name: str) -> None:
    load(b, name)
    unbind(b, name, Unset("was deleted"))


def unbind(b: FunctionBuilder, name: str, reason: Unset) -> None:
    if (variable := b.scope.find(name)) is None:
        raise b.error(f"a script cannot delete the global '{name}'")
    if isinstance(entry := b.env.get(variable), InCell):
        b.add("list::clear", [entry.cell])
    else:
        b.env.entries[variable] = reason


def named(b: FunctionBuilder, names: list[str]) -> list[Variable]:
    """The variables of these names that are not in cells."""
    found = (b.scope.find(name) for name in names)
    return [variable for variable in found if variable and not isinstance(b.env.get(variable), InCell)]
