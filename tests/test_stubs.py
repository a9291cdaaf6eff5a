import subprocess
import sys


def test_the_stubs_are_current():
    # In a process of its own, where no test has defined an operator.
    command = [sys.executable, "-m", "opscript.codegen.bindings.eager_stubs", "--check"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stdout}{done.stderr}renew them with: python {' '.join(command[1:3])}"
