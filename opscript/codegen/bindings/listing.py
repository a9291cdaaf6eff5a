"""Reading a listing: entries in the form of `native_functions.yaml`, or one schema a line."""

from __future__ import annotations

import itertools
import json
import keyword
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

import yaml
from attrs import evolve

from opscript.errors import SchemaError, Span, did_you_mean
from opscript.ops.library.definitions import Key, check_namespace, check_schema, dispatch_key
from opscript.schema import FunctionSchema, parse_schema
from opscript.types import TensorType, dtypes

MAX_NESTING = 100
_ENTRY_KEYS = ("func", "dispatch", "variants", "doc")
_KEY_NAMES = {Key.CPU: "CPU", Key.COMPOSITE: "Composite", Key.META: "Meta"}
_ODD_SPACE_HINT = "this line has a tab or a no-break space, where YAML needs plain spaces"
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
Item = TypeVar("Item")


class Entry(NamedTuple):
    schema: FunctionSchema
    span: Span
    kernels: dict[str, str]  # dotted paths, by "CPU", "Composite" or "Meta"
    is_method: bool = False
    doc: str = ""
    by_dtype: Mapping[str, str] = {}  # the CPU kernels that serve one dtype, by its name
    c_kernels: Mapping[str | None, str] = {}  # the names of C functions, by dtype; None is for any other

    @property
    def namespace(self) -> str:
        return self.schema.name.rpartition("::")[0]

    @property
    def name(self) -> str:
        return self.schema.name.rpartition("::")[2]

    @property
    def flat_name(self) -> str:
        """The name and the overload's, as one identifier."""
        return "_".join(filter(None, (self.name, self.schema.overload_name)))

    @property
    def c_name(self) -> str:
        """What its result is called in C, and its kernel unless the listing names one."""
        return f"{self.namespace}_{self.flat_name}"


def grouped(items: Iterable[Item], key: Callable[[Item], str]) -> dict[str, list[Item]]:
    groups: dict[str, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def read_entries(path: str | os.PathLike[str]) -> list[Entry]:
    """The entries as they are written. Raises `SchemaError`, which points into the file."""
    data = Path(path).read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SchemaError(f"{path}:{line}: this is not UTF-8 text", help="save the listing as UTF-8") from None
    source = _Source(os.fspath(path), re.sub(r"\r\n?", "\n", text))
    first = next((line.strip() for line in source.lines if line.strip()[:1] not in ("", "#")), "")
    entries = list(source.yaml_entries() if re.match(r"[-[{%]|\w+:(\s|$)", first) else source.line_entries())
    if not entries:
        raise SchemaError(f"{path} lists no operators")
    for first_entry, *again in grouped(entries, lambda entry: entry.schema.full_name).values():
        if again:
            message = f"{first_entry.schema.full_name} is listed twice: here and at {first_entry.span}"
            raise SchemaError(message, again[0].span, "give each overload a name of its own")
    return entries


def read_listing(
    path: str | os.PathLike[str],
    namespace: str | None = None,
    kernels: str | None = None,
    *,
    has_c: bool = False,
    only_c: bool = False,
) -> list[Entry]:
    """The entries, ready to bind: each has a namespace, and whole paths to its kernels.

    With `has_c`, a CPU kernel whose name has no dot is in C. With `only_c`, no module will bring kernels in Python.
    """
    if kernels is not None and not _is_dotted(kernels):
        raise SchemaError(f"{kernels!r} is not the name of a module", help="write it as in an import statement")
    entries, seen = [], dict[str, Entry]()
    for entry in read_entries(path):
        try:
            entry = _in_namespace(entry, namespace or entry.namespace)
            entry = _with_whole_paths(_with_c_kernels(entry, only_c) if has_c else entry, kernels)
            if (earlier := seen.setdefault(entry.schema.full_name, entry)) is not entry:
                raise SchemaError(f"{entry.schema.full_name} is listed twice: here and at {earlier.span}")
        except SchemaError as error:
            raise SchemaError(error.message, entry.span, error.help) from None
        entries.append(entry)
    return entries


def _in_namespace(entry: Entry, namespace: str) -> Entry:
    if not namespace:
        raise SchemaError(f"{entry.name} has no namespace", help=f"write ns::{entry.name}, or give --namespace")
    check_namespace(namespace)
    if keyword.iskeyword(namespace):
        raise SchemaError(f"Python cannot import a module called '{namespace}'", help="choose another namespace")
    schema = evolve(entry.schema, name=f"{namespace}::{entry.name}")
    check_schema(schema)
    return entry._replace(schema=schema)


def _with_c_kernels(entry: Entry, only_c: bool) -> Entry:
    """Move the kernels that are in C to `c_kernels`. An entry that would be left with none gets `NS_name`."""
    others = {key: path for key, path in entry.kernels.items() if key != "CPU"}
    on_cpu: dict[str | None, str] = {None: entry.kernels["CPU"]} if "CPU" in entry.kernels else {}
    on_cpu.update(entry.by_dtype.items())
    in_c = {dtype: name for dtype, name in on_cpu.items() if "." not in name}
    in_python = {dtype: path for dtype, path in on_cpu.items() if "." in path}
    if only_c and in_c and in_python:
        raise SchemaError(f"{entry.name} has kernels both in C and in Python", help="add --library, and a module")
    if not in_c and (only_c or not (in_python or "Composite" in others)):
        in_c = {None: entry.c_name}
    kernels = others | ({"CPU": in_python[None]} if None in in_python else {})
    by_dtype = {dtype: path for dtype, path in in_python.items() if dtype}
    return entry._replace(kernels=kernels, by_dtype=by_dtype, c_kernels=in_c)


def _with_whole_paths(entry: Entry, module: str | None) -> Entry:
    def whole(paths: Mapping[str, str]) -> dict[str, str]:
        return {key: path if "." in path or not module else f"{module}.{path}" for key, path in paths.items()}

    kernels = whole(entry.kernels)
    if module and not (kernels.keys() - {"Meta"} or entry.by_dtype or entry.c_kernels):
        kernels["CPU"] = " or ".join(f"{module}.{name}" for name in dict.fromkeys((entry.flat_name, entry.name)))
    return entry._replace(kernels=dict(sorted(kernels.items())), by_dtype=whole(entry.by_dtype))


def _is_dotted(path: str) -> bool:
    return all(part.isidentifier() for part in path.split("."))


class _Source:
    def __init__(self, filename: str, text: str) -> None:
        self.filename, self.text, self.lines = filename, text, text.split("\n")

    def span(self, line: int, column: int, length: int | None = None) -> Span:
        """Lines count from 0 here, as YAML's do. With no length, it runs to the end of the line."""
        text = self.lines[line] if line < len(self.lines) else ""
        return Span(self.filename, line + 1, column, len(text.rstrip()) if length is None else column + length, text)

    def at(self, node: yaml.Node | yaml.Event) -> Span:
        assert node.start_mark is not None
        return self.span(node.start_mark.line, node.start_mark.column)

    def schema(self, text: str, line: int, column: int) -> FunctionSchema:
        """Parse the schema that starts here. Quoting and folding may have changed its white space."""
        try:
            return parse_schema(text.strip())
        except SchemaError as error:
            assert error.span is not None
            *earlier, last = text.strip().split("\n")[: error.span.line]
            before = len("".join("".join([*earlier, last[: error.span.column]]).split()))
            marks = list(itertools.islice(self._marks(line, column), min(before + 1, len("".join(text.split())))))
            place = self.span(*(marks or [(line, column)])[-1], error.span.end_column - error.span.column)
            raise SchemaError(error.message, place, error.help) from None

    def _marks(self, line: int, column: int) -> Iterator[tuple[int, int]]:
        """Where each character from here on stands, white space aside."""
        for number in range(line, len(self.lines)):
            for found in re.compile(r"\S").finditer(self.lines[number], column if number == line else 0):
                yield number, found.start()

    def line_entries(self) -> Iterator[Entry]:
        for number, line in enumerate(self.lines):
            if (text := line.strip()) and not text.startswith("#"):
                quoted = text[0] in "\"'" and text[-1] == text[0]
                column = line.index(text) + quoted
                yield Entry(self.schema(text[1:-1] if quoted else text, number, column), self.span(number, column), {})

    def yaml_entries(self) -> Iterator[Entry]:
        try:
            self._check_nesting()
            for document in yaml.compose_all(self.text, _Loader):
                if isinstance(document, yaml.SequenceNode):
                    yield from map(self._entry, document.value)
                elif document.value:
                    raise SchemaError("a listing is a list", self.at(document), "start each entry with '- func:'")
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark
            span = mark and self.span(mark.line, mark.column, 1)
            hint = _ODD_SPACE_HINT if span and re.search(r"[^\S ]", span.text) else None
            raise SchemaError(f"this is not valid YAML: {error.problem}", span or None, hint) from None
        except yaml.reader.ReaderError as error:
            span = Span.at_offset(self.filename, self.text, max(0, self.text.find(chr(error.character))))
            raise SchemaError(f"this is not valid YAML: {error.reason}", span) from None

    def _check_nesting(self) -> None:
        depth = 0  # composing recurses in C, where running out of stack is a crash
        for event in yaml.parse(self.text, _Loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING:
                raise SchemaError(f"the listing nests past the limit of {MAX_NESTING} levels", self.at(event))

    def _entry(self, node: yaml.Node) -> Entry:
        fields = {"func": node} if isinstance(node, yaml.ScalarNode) else self._fields(node, "an entry")
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if key.value not in _ENTRY_KEYS and (hint := did_you_mean(key.value.lower(), _ENTRY_KEYS)):
                raise SchemaError(f"an entry has no key {key.value!r}", self.at(key), hint)
        if "func" not in fields:
            raise SchemaError("this entry has no 'func'", self.at(node), "write '- func: ns::name(...) -> ...'")
        func = fields["func"]
        text, line, column = self._text(func, "a schema"), func.start_mark.line, func.start_mark.column
        style = getattr(func, "style", None)
        schema = self.schema(text, *((line + 1, 0) if style in ("|", ">") else (line, column + bool(style))))
        kernels, by_dtype = self._kernels(fields["dispatch"]) if "dispatch" in fields else ({}, {})
        is_method = "variants" in fields and "method" in self._variants(fields["variants"])
        doc = self._text(fields["doc"], "text").strip() if "doc" in fields else ""
        return Entry(schema, self.at(func), kernels, is_method and _takes_receiver(schema), doc, by_dtype)

    def _fields(self, node: yaml.Node, what: str) -> dict[str, yaml.Node]:
        """A mapping's values by key, without those left empty."""
        if not isinstance(node, yaml.MappingNode):
            raise SchemaError(f"{what} holds lines of the form 'key: value'", self.at(node))
        for name, (_, *again) in grouped(node.value, lambda pair: self._text(pair[0], "a key")).items():
            if again:
                raise SchemaError(f"'{name}' is given twice", self.at(again[0][0]), "a new entry starts with '- '")
        yaml.constructor.SafeConstructor().flatten_mapping(node)
        return {key.value: value for key, value in node.value if not value.tag.endswith(":null")}

    def _text(self, node: yaml.Node, what: str) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise SchemaError(f"expected {what} here", self.at(node), "put it in quotes if it holds ': '")
        return str(node.value)

    def _variants(self, node: yaml.Node) -> list[str]:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        names = [name.strip() for item in items for name in self._text(item, "a variant").split(",")]
        for name in names:
            if name not in ("function", "method"):
                hint = did_you_mean(name, ("function", "method")) or "write function, method or both"
                raise SchemaError(f"there is no variant {name!r}", self.at(node), hint)
        return names

    def _kernels(self, node: yaml.Node) -> tuple[dict[str, str], dict[str, str]]:
        """The kernels by dispatch key, and the CPU's by dtype."""
        kernels: dict[str, str] = {}
        by_dtype: dict[str, str] = {}
        for names, value in self._fields(node, "'dispatch'").items():
            try:
                keys = [dispatch_key(name.strip()) for name in names.split(",")]
            except SchemaError as error:
                raise SchemaError(error.message, self.at(value), error.help) from None
            for key in filter(None, keys):
                if key is Key.CPU and isinstance(value, yaml.MappingNode):
                    by_dtype = self._kernels_by_dtype(value)
                    kernels |= {"CPU": by_dtype.pop("default")} if "default" in by_dtype else {}
                else:
                    kernels.setdefault(_KEY_NAMES[key], self._path(value))
        return kernels, by_dtype

    def _kernels_by_dtype(self, node: yaml.Node) -> dict[str, str]:
        kernels: dict[str, str] = {}
        for key, value in node.value:  # `{half, float: f}` reads as two keys, the first with no value
            if value.tag.endswith(":null"):
                raise SchemaError(f"'{key.value}' has no kernel", self.at(key), "inside braces, quote a list of dtypes")
        for names, value in self._fields(node, "'CPU'").items():
            for name in (dtypes.ALIASES.get(name.strip(), name.strip()) for name in names.split(",")):
                if name not in (known := [*dtypes.SPELLINGS, "default"]):
                    raise SchemaError(f"there is no dtype {name!r}", self.at(value), did_you_mean(name, known))
                if name in kernels:
                    raise SchemaError(f"{name} is given two kernels", self.at(value))
                kernels[name] = self._path(value)
        return kernels

    def _path(self, node: yaml.Node) -> str:
        path = self._text(node, "a kernel's dotted path").strip()
        if not _is_dotted(path):
            raise SchemaError(f"{path!r} is not a dotted path", self.at(node), "write module.function")
        return path


def _takes_receiver(schema: FunctionSchema) -> bool:
    """Whether `x.name(...)` can mean `name(x, ...)`."""
    first, *others = schema.arguments or [None]
    return first is not None and isinstance(first.type, TensorType) and all(a and a.name != "self" for a in others)
