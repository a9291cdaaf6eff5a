"""A TorchScript archive as a module. Its printed code goes through the one front end, a method at a time."""

from __future__ import annotations

from opscript.formats.archive import expecting
from opscript.jit.loading.torchscript.archive import TorchScriptArchive
from opscript.jit.loading.torchscript.code import Code
from opscript.jit.modules.freezing import Model
from opscript.jit.modules.module import ScriptObject
from opscript.types import ANY


def build_torchscript(archive: TorchScriptArchive, model: Model) -> ScriptObject:
    with expecting("the archive's module"):
        definitions = Code(archive, model).definitions
        root: ScriptObject = definitions.build(archive.root, ANY)
        model.freeze(root, definitions.constants)
    return root
