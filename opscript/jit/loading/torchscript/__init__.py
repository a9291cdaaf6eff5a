"""A TorchScript archive as a module. Its printed code goes through the one front end, a method at a time."""

from __future__ import annotations

from opscript.formats.archive import Archive, expecting
from opscript.jit.loading.torchscript.archive import read_archive
from opscript.jit.loading.torchscript.code import Code
from opscript.jit.modules.freezing import Model
from opscript.jit.modules.module import ScriptObject


def read_torchscript(archive: Archive, model: Model) -> ScriptObject:
    sources, pickled = read_archive(archive)
    with expecting("the archive's module"):
        definitions = Code(sources, model).definitions
        root = definitions.build_root(pickled)
        model.freeze(root, definitions.constants)
    return root
