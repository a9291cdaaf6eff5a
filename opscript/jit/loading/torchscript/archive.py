"""TorchScript archives, as `torch.jit.save` writes them: printed code, constants and one root object."""

from __future__ import annotations

import ast
import keyword
import re
import warnings

from attrs import Factory, define, frozen

from opscript.codegen.native.runtime import keys
from opscript.errors import FormatError
from opscript.formats.archive import Archive, damaged, expecting
from opscript.formats.pickles import PickledObject, read_pickle

NEWEST_VERSION = 10

_QUANTIZED_CALL = re.compile(r"(ops\.quantized\.|torch\.(de)?quantize)\w*\(")
_FULL_WIDTH = 0xFEE0
_ANY_KEYWORD = "|".join(keyword.kwlist)
# A string, which stays; or a keyword that TorchScript lacks, one after a dot, or one that a class declares.
_KEYWORD_AS_NAME = re.compile(
    r'"(?:[^"\\\n]|\\.)*"|(?P<word>\b(?:async|await|except|finally|from|lambda|nonlocal|try|yield)\b'
    rf"|(?<=[\w)]\.)(?:{_ANY_KEYWORD})\b|(?<=\n  )(?:{_ANY_KEYWORD})(?= : ))"
)


@frozen(eq=False)
class FunctionSource:
    tree: ast.FunctionDef
    filename: str
    text: str  # of the whole file


@define
class ClassSource:
    name: str
    base: str  # Module, NamedTuple, Enum, ModuleInterface or ""
    attributes: dict[str, ast.expr] = Factory(dict)  # the annotation of each
    constants: dict[str, tuple[ast.expr, ast.expr]] = Factory(dict)  # the annotation and the value of each Final
    assigned: dict[str, ast.expr] = Factory(dict)  # `__parameters__` and the like, or an enum's members
    methods: dict[str, FunctionSource] = Factory(dict)


@frozen
class TorchScriptArchive:
    version: int
    definitions: dict[str, ClassSource | FunctionSource]  # by qualified name
    constants: tuple[object, ...]
    is_quantized: bool
    digest: str  # of the version and the code


def read_archive(archive: Archive) -> tuple[TorchScriptArchive, PickledObject]:
    """The code, which a model keeps, and its root object, which holds the weights."""
    with expecting("the version"):
        version = int(archive.text(".data/version" if ".data/version" in archive else "version"))
    if not 1 <= version <= NEWEST_VERSION:
        raise FormatError(f"the archive has version {version}, and opscript reads versions 1 to {NEWEST_VERSION}")
    if "model.json" in archive:
        raise FormatError("the archive is from torch 1.2 or before", help="load it in torch and save it again")
    constants, root = read_pickle(archive, "constants"), read_pickle(archive, "data")
    if not isinstance(constants, tuple) or not isinstance(root, PickledObject):
        raise damaged("it holds no module")
    definitions: dict[str, ClassSource | FunctionSource] = {}
    is_quantized, texts = False, list[tuple[str, str]]()
    for name in archive:
        if name.startswith("code/") and name.endswith(".py"):
            with expecting(name):
                definitions |= _read_code(name, text := archive.text(name))
            is_quantized |= bool(_QUANTIZED_CALL.search(text))
            texts.append((name, text))
    return TorchScriptArchive(version, definitions, constants, is_quantized, keys.digest(version, texts)), root


def _read_code(filename: str, text: str) -> dict[str, ClassSource | FunctionSource]:
    module = filename.removeprefix("code/").removesuffix(".py").replace("/", ".")
    definitions: dict[str, ClassSource | FunctionSource] = {}
    for statement in _parse(filename, text).body:
        if isinstance(statement, ast.FunctionDef):
            definitions[f"{module}.{statement.name}"] = FunctionSource(statement, filename, text)
        elif isinstance(statement, ast.ClassDef):
            name = f"{module}.{statement.name}"
            definitions[name] = _read_class(name, statement, filename, text)
    return definitions


def _disguise(found: re.Match[str]) -> str:
    """Python takes a word with a full-width letter for no keyword, and then reads it as the plain name."""
    word = found["word"]
    return chr(ord(word[0]) + _FULL_WIDTH) + word[1:] if word else found[0]


def _parse(filename: str, text: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(_KEYWORD_AS_NAME.sub(_disguise, text), filename)
    except MemoryError:  # how the parser reports that its stack is full
        raise RecursionError from None
    except SyntaxError as error:
        if "too many" not in error.msg:
            raise damaged(f"{filename}:{error.lineno}: {error.msg}") from None
        above = "\n".join(text.split("\n")[: error.lineno])
        function = ["?", *re.findall(r"^ {0,2}def (\w+)", above, re.MULTILINE)][-1]
        raise FormatError(
            f"{filename}: function '{function}' nests past the limit of Python's parser ({error.msg})",
            help="torch adds a level for each 'elif' and early return: split the function and save the model again",
        ) from None


def _read_class(name: str, tree: ast.ClassDef, filename: str, text: str) -> ClassSource:
    source = ClassSource(name, "".join(map(ast.unparse, tree.bases)))
    for statement in tree.body:
        match statement:
            case ast.FunctionDef():
                source.methods[statement.name] = FunctionSource(statement, filename, text)
            case ast.AnnAssign(ast.Name(key), ast.Subscript(ast.Name("Final"), annotation), ast.expr() as value):
                source.constants[key] = (annotation, value)
            case ast.AnnAssign(ast.Name(key), annotation):
                source.attributes[key] = annotation
            case ast.Assign([ast.Subscript(ast.Name("__annotations__"), ast.Constant(str(key)))], annotation):
                source.attributes[key] = annotation
            case ast.Assign([ast.Name(key)], value):
                source.assigned[key] = value
    return source
