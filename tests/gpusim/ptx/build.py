"""Usage: build.py STEM < PTX.  Writes STEM.ptx and STEM.so, and prints a CUDA error code and any message."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from parse import Unknown
from translate import Translator

INVALID_IMAGE, INVALID_PTX, UNSUPPORTED_PTX_VERSION, NOT_SUPPORTED = 200, 218, 222, 801
FLAGS = "-O1 -w -shared -fPIC -fwrapv -fno-strict-aliasing -ffp-contract=off -fno-math-errno -fvisibility=hidden"


def build(stem: Path, text: str, scratch: Path) -> tuple[int, str]:
    if ".version" not in text:
        return INVALID_IMAGE, "this is not PTX"
    (scratch / "module.ptx").write_text(text)
    source, registers = (scratch / "module.ptx").replace(stem.with_suffix(".ptx")), {}
    if shutil.which("ptxas"):
        architecture = "sm_90a" if re.search(r"\.target\s+sm_90a", text) else "sm_90"
        command = ["ptxas", "-v", "-arch", architecture, "-o", scratch / "module.cubin", source]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            return UNSUPPORTED_PTX_VERSION if "Unsupported .version" in done.stderr else INVALID_PTX, done.stderr
        found = re.findall(r"entry function '(.*?)'[\s\S]*?Used (\d+) registers", done.stdout + done.stderr)
        registers = {name: int(count) for name, count in found}
    try:
        (scratch / "module.c").write_text(Translator(text).module(source, registers))
    except Unknown as error:
        return (
            NOT_SUPPORTED,
            f"{error} is not covered: add it to ptx/instructions.py\n  the PTX is {source}",
        )
    here = Path(__file__).parent
    command = [*shlex.split((here.parent / "compiler").read_text()), *FLAGS.split(), f"-I{here}", f"-L{here.parent}"]
    command += ["-o", "module.so", "module.c", "-lcuda", "-lm"]
    done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
    if done.returncode:
        return NOT_SUPPORTED, f"the translation of {source} does not compile:\n{done.stderr}"
    os.replace(scratch / "module.so", stem.with_suffix(".so"))
    return 0, ""


if __name__ == "__main__":
    stem = Path(sys.argv[1])
    with tempfile.TemporaryDirectory(dir=stem.parent) as folder:
        print(*build(stem, sys.stdin.read(), Path(folder)))
