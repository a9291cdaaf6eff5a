"""A TorchScript archive as a module. Its printed code goes through the one front end, a method at a time."""

from __future__ import annotations

from opscript.formats.archive import Archive, expecting
from opscript.jit.loading.torchscript.archive import read_archive
from opscript.jit.loading.torchscript.code import Code
from opscript.jit.loading.torchscript.remembered import RememberedMethods
from opscript.jit.modules.freezing import Model
from opscript.jit.modules.module import ScriptObject


def read_torchscript(archive: Archive, model: Model) -> ScriptObject:
    sources, pickled = read_archive(archive)
    with expecting("the archive's module"):
        code = Code(sources, model)
        definitions = code.definitions
        root = definitions.build_root(pickled)
        model.freeze(root, definitions.constants)
    code.remembered = RememberedMethods(sources, model, definitions.classes(), definitions.constants)
    return root
