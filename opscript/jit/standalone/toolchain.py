"""Running the system's C compiler, which compiles a library's glue and links it."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from opscript.codegen.native.cpu.families import Family
from opscript.errors import Error

_CPP_SUFFIXES = (".cc", ".cpp", ".cxx")


class Toolchain:
    """It works in a folder of its own."""

    def __init__(self, family: Family, folder: Path) -> None:
        self.folder, self._has_cpp = folder, False
        usual = f"{family.architecture}-linux-gnu-gcc" if family.is_foreign else "cc"
        self._cc = shlex.split(os.environ.get("CC", "")) or [usual]
        if not shutil.which(self._cc[0]):
            raise Error(
                f"building a library needs the C compiler '{self._cc[0]}'", help="install it, or name another in CC"
            )

    def _run(self, *command: str) -> None:
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise Error(f"{command[0]} failed\n{(done.stdout + done.stderr).strip()}")

    def compile(self, source: Path, output: str, *options: str) -> str:
        self._has_cpp |= source.suffix in _CPP_SUFFIXES
        self._run(*self._cc, "-O2", "-fPIC", *options, "-c", str(source), "-o", output)
        return output

    def link(self, objects: Sequence[str], name: str, exported: Sequence[str]) -> bytes:
        (self.folder / "exports").write_text(f"{{ global: {'; '.join(exported)}; local: *; }};\n")
        # `nodelete` keeps the code mapped under the pool's threads, which `dlclose` does not stop.
        options = f"-Wl,-soname,{name},--version-script,exports,-z,nodelete,-z,defs,-z,noexecstack,-rpath,$ORIGIN"
        libraries = ["-lm", "-lpthread", "-ldl", *["-lstdc++"] * self._has_cpp]
        self._run(*self._cc, "-shared", "-s", options, *objects, *libraries, "-o", name)
        return (self.folder / name).read_bytes()

    def archive(self, objects: Sequence[str], name: str) -> bytes:
        self._run(os.environ.get("AR", "ar"), "rcsD", name, *objects)
        return (self.folder / name).read_bytes()
