"""The torch that the program has imported."""

import sys
from typing import Any, TypeAlias

torch = sys.modules["torch"]
TorchObject: TypeAlias = Any  # its classes cannot be named without importing it
