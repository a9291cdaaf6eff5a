"""An exported program as a function: its state, then its arguments, nested as the model took them."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Iterator
from typing import Any

from attrs import frozen

from opscript.errors import FormatError
from opscript.formats.archive import Archive, expecting
from opscript.formats.exported.arguments import Json, name_of, only, type_of_argument
from opscript.formats.exported.nodes import Scope
from opscript.formats.exported.sizes import SizeChecks
from opscript.formats.exported.state import layout_of, read_state
from opscript.formats.programs import Program, Role, StateEntry
from opscript.ir import Exit, Graph, Kind, Value
from opscript.types import NONE, TENSOR, Array, TupleType, Type, dict_of, join, list_of, type_of

_OLDEST_LAYOUT = "serialized_exported_program.json"
_NEWEST_SCHEMA = 8
_STATE_NAMES = {"parameter": "parameter_name", "buffer": "buffer_name", "tensor_constant": "tensor_constant_name"}
_ROLES = {"parameter": Role.PARAMETER, "buffer": Role.BUFFER, "tensor_constant": Role.ATTRIBUTE}
_DICTS = ("builtins.dict", "collections.OrderedDict", "torch.fx.immutable_collections.immutable_dict")
_LISTS = ("builtins.list", "torch.fx.immutable_collections.immutable_list")


@frozen
class _Tree:
    """How values nest. `keys` are a dict's keys or a tuple's field names."""

    kind: Kind | None  # of the node that makes such a container; None for a leaf
    keys: tuple[Any, ...] | None
    children: tuple[_Tree, ...]


def read_exported(archive: Archive) -> Program:
    members = [name for name in archive if re.fullmatch(r"models/[^/]+\.json", name) or name == _OLDEST_LAYOUT]
    if not members:
        raise FormatError(
            "the file is a .pt2 package with no exported program in it, such as AOTInductor writes",
            help="save the program itself with torch.export.save",
        )
    member = "models/model.json" if "models/model.json" in members else members[0]
    with expecting(member):
        program = archive.json(member)
        if (major := program["schema_version"]["major"]) > _NEWEST_SCHEMA:
            raise FormatError(f"the program has schema version {major}, and opscript reads up to {_NEWEST_SCHEMA}")
        tensors = read_state(archive, member.removeprefix("models/").removesuffix(".json"))
        return _Reader(program, tensors).read()


class _Reader:
    def __init__(self, program: Json, tensors: dict[str, Array]) -> None:
        self.module, self.guards, self.tensors = program["graph_module"], program.get("guards_code", ()), tensors
        self.graph = Graph(name="forward")
        self.scope = Scope(self.graph, set())
        self.state: list[StateEntry] = []
        self.written_back: dict[str, Value] = {}  # by the name that a mutation gives for its target
        self.sizes = SizeChecks(self.scope, program["range_constraints"])

    def read(self) -> Program:
        source, call = self.module["graph"], self.module["module_call_graph"][0]["signature"]
        leaves = []
        for argument, spec in zip(source["inputs"], self.module["signature"]["input_specs"], strict=True):
            kind, content = only(spec)
            if kind in _STATE_NAMES:
                self._add_state(argument, kind, content)
            elif kind in ("user_input", "constant_input"):
                leaves.append(argument)
            elif kind == "token":
                self.scope.bind(argument, self.scope.add(Kind.UNINITIALIZED, [], TENSOR)[0])
            else:
                raise FormatError(f"the program takes an input of a kind that opscript cannot give it: {kind}")
        signature = self._add_arguments(call, leaves)
        self.sizes.finish(self.guards)
        results = []
        for result, spec in zip(self.scope.run(source), self.module["signature"]["output_specs"], strict=True):
            kind, content = only(spec)
            if kind.endswith("_mutation"):
                self.scope.call("aten::copy_", self.written_back[content[kind.replace("mutation", "name")]], result)
            elif kind == "user_output":
                results.append(result)
        self.graph.close(Exit.RETURN, [self._pack(self._tree(json.loads(call["out_spec"])[1]), results[::-1])])
        return Program(self.graph, signature, self.state, self.scope.missing)

    def _add_state(self, argument: Json, kind: str, spec: Json) -> None:
        name = spec[_STATE_NAMES[kind]]
        role = _ROLES[kind] if spec.get("persistent", True) else Role.NON_PERSISTENT_BUFFER
        self.state.append(StateEntry(name, self.tensors[name], role))
        value = self.written_back[name] = Value(TENSOR)
        self.graph.inputs.append(value)
        self.scope.bind(argument, value)

    def _add_arguments(self, call: Json, leaves: list[Json]) -> inspect.Signature:
        positional, keywords = self._tree(json.loads(call["in_spec"])[1]).children
        count, known = len(positional.children), call.get("forward_arg_names") or []
        names = [*known[:count], *(f"input_{i}" for i in range(len(known), count)), *(keywords.keys or ())]
        to_type, to_bind = iter(leaves), leaves[::-1]
        parameters = []
        for index, (name, tree) in enumerate(zip(names, positional.children + keywords.children, strict=True)):
            self.graph.inputs.append(Value(self._type(tree, to_type), name))
            self._unpack(tree, self.graph.inputs[-1], name, to_bind)
            declared = self.sizes.declared.get(self.graph.inputs[-1], inspect.Parameter.empty)
            kind = inspect.Parameter.POSITIONAL_OR_KEYWORD if index < count else inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(name, kind, annotation=declared))
        return inspect.Signature(parameters)

    def _tree(self, spec: Json) -> _Tree:
        kind, context, children = spec["type"], spec["context"], tuple(map(self._tree, spec["children_spec"]))
        if kind is None:
            return _Tree(None, None, ())
        if kind == "collections.namedtuple":
            keys = self.module.get("treespec_namedtuple_fields", {}).get(context, {}).get("field_names")
        elif kind == "collections.defaultdict":
            return _Tree(Kind.DICT_CONSTRUCT, tuple(context["dict_context"]), children)
        else:
            keys = json.loads(context) if isinstance(context, str) and context.startswith("[") else None
        if kind in _DICTS or kind in _LISTS:
            return _Tree(Kind.DICT_CONSTRUCT if kind in _DICTS else Kind.LIST_CONSTRUCT, tuple(keys or ()), children)
        # Any other class, such as a dataclass, stands as a tuple with its field names.
        fields = keys[0] if keys and isinstance(keys[0], list) else keys
        named = fields and len(fields) == len(children) and all(isinstance(field, str) for field in fields)
        return _Tree(Kind.TUPLE_CONSTRUCT, tuple(fields) if named else None, children)

    def _type(self, tree: _Tree, leaves: Iterator[Json]) -> Type:
        if not tree.kind:
            argument = next(leaves, {})
            return type_of_argument(argument) if name_of(argument) else type_of(self.scope.read(argument))
        return _container_type(tree, [self._type(child, leaves) for child in tree.children])

    def _unpack(self, tree: _Tree, value: Value, place: str, leaves: list[Json]) -> None:
        """Bind the leaves of an argument. `leaves` has the next one last."""
        scope = self.scope
        if not tree.kind:
            return self._bind_leaf(leaves.pop(), value, place)
        if isinstance(value.type, TupleType):
            items = scope.add(Kind.TUPLE_UNPACK, [value], *value.type.items)
        elif tree.kind == Kind.LIST_CONSTRUCT:
            items = scope.add(Kind.LIST_UNPACK, [value], *value.type.children * len(tree.children))
        else:
            items = [scope.call("py::getitem", value, key) for key in tree.keys or ()]
        for key, child, item in zip(tree.keys or range(len(items)), tree.children, items, strict=True):
            if (wanted := self._type(child, reversed(leaves))) != item.type:
                (item,) = scope.add(Kind.REFINE, [item], wanted)
            self._unpack(child, item, f"{place}[{key!r}]", leaves)

    def _bind_leaf(self, argument: Json, value: Value, place: str) -> None:
        """The program holds only for the arguments that it was exported for, so those are checked."""
        scope, name = self.scope, name_of(argument)
        if name is None:
            if value.type is not NONE:
                fixed = scope.read(argument)
                error = RuntimeError(f"the program was exported for {place} = {fixed!r}")
                scope.check(scope.call("py::eq", value, fixed), error)
            return
        scope.bind(argument, value)
        self.written_back[name] = value
        if "as_tensor" in argument:
            meta = self.module["graph"]["tensor_values"][name]
            layout_of(meta["layout"])
            self.sizes.check_shape(value, meta["sizes"], place)
        elif "as_sym_int" in argument:
            self.sizes.check_number(value, self.module["graph"]["sym_int_values"][name], place)

    def _pack(self, tree: _Tree, leaves: list[object]) -> Value:
        if not tree.kind:
            return self.scope.value(leaves.pop())
        items = [self._pack(child, leaves) for child in tree.children]
        type_ = _container_type(tree, [item.type for item in items])
        if tree.kind == Kind.DICT_CONSTRUCT:
            items = [each for pair in zip(tree.keys or (), items, strict=True) for each in pair]
        return self.scope.add(tree.kind, items, type_)[0]


def _container_type(tree: _Tree, items: list[Type]) -> Type:
    if tree.kind == Kind.TUPLE_CONSTRUCT:
        return TupleType(tuple(items), tree.keys)
    if tree.kind == Kind.LIST_CONSTRUCT:
        return list_of(join(*items))
    return dict_of(join(*map(type_of, tree.keys or ())), join(*items))
