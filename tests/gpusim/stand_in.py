"""Builds the stand-ins for libcuda.so.1 and libcublas.so.13. As a script, it runs a command with them."""

import fcntl
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCES = sorted(path for pattern in ("driver/*.[ch]", "ptx/*.py", "ptx/*.h") for path in HERE.glob(pattern))
FLAGS = "-O2 -w -shared -fPIC -fno-strict-aliasing -ffp-contract=off -fvisibility=hidden -U_FORTIFY_SOURCE"
LIBRARIES = ("libcuda.so.1", "libcublas.so.13")


def compiler():
    """gcc, or else the one that the `test` extra brings."""
    if gcc := shutil.which("gcc"):
        return [gcc]
    return [str(Path(importlib.util.find_spec("ziglang").origin).with_name("zig")), "cc", "-fno-sanitize=all"]


def _build(home):
    """The folder gets its own copy of the translator, so that the libraries need nothing outside it."""
    for source in SOURCES:
        (home / source.parent.name).mkdir(exist_ok=True)
        shutil.copyfile(source, home / source.parent.name / source.name)
    (home / "modules").mkdir(exist_ok=True)
    (home / "compiler").write_text(shlex.join(compiler()))
    driver = [f"driver/{path.name}" for path in SOURCES if path.suffix == ".c" and path.name != "cublas.c"]
    driver += [f'-DHOME="{home}"', f'-DPYTHON="{sys.executable}"', "-ldl", "-lpthread"]
    cublas = ["-O3", "driver/cublas.c", "-L.", "-lcuda", "-Wl,-rpath,$ORIGIN"]
    for library, arguments in zip(LIBRARIES, (driver, cublas)):
        command = [*compiler(), *FLAGS.split(), f"-Wl,-soname,{library}", "-o", library, *arguments, "-lm"]
        subprocess.run(command, cwd=home, check=True)
        (link := home / library.rpartition(".so")[0]).with_suffix(".so").unlink(missing_ok=True)
        link.with_suffix(".so").symlink_to(library)
    (home / "built").touch()


def built():
    """The folder that has the libraries, and the kernels that they have translated."""
    setting = f"{sys.executable} {shutil.which('ptxas')} {compiler()}".encode()
    key = hashlib.sha256(b"".join(path.read_bytes() for path in SOURCES) + setting).hexdigest()[:16]
    home = HERE.parents[1] / ".gpusim_cache" / key
    home.mkdir(parents=True, exist_ok=True)
    with open(home / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / "built").exists():
            _build(home)
    return home


def environment():
    """For a process that is to find the stand-ins."""
    path = os.pathsep.join(filter(None, [str(built()), os.environ.get("LD_LIBRARY_PATH")]))
    return {**os.environ, "LD_LIBRARY_PATH": path}


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit("usage: python stand_in.py COMMAND...")
    os.execvpe(sys.argv[1], sys.argv[1:], environment())
