"""The methods of `str`, and turning values into text."""

import warnings
from typing import Any

import numpy as np

from opscript.cuda.arrays import CudaArray
from opscript.ops.builtin.python.declaring import declare, declare_methods
from opscript.ops.core.operator import Effect
from opscript.ops.core.printing import tensor_repr

_WITHIN = "int? start=None, int? end=None)"
_SIGNATURES = {
    "(str self) -> str": "capitalize casefold lower swapcase title upper",
    "(str self) -> bool": "isalnum isalpha isascii isdecimal isdigit isidentifier islower isnumeric isprintable "
    "isspace istitle isupper",
    "(str self, str? chars=None) -> str": "strip lstrip rstrip",
    '(str self, int width, str fillchar=" ") -> str': "center ljust rjust",
    f"(str self, str sub, {_WITHIN} -> int": "count find index rfind rindex",
    f"(str self, Union(str, (str, ...)) affix, {_WITHIN} -> bool": "startswith endswith",
    "(str self, str? sep=None, int maxsplit=-1) -> str[]": "split rsplit",
    "(str self, str sep) -> (str, str, str)": "partition rpartition",
    "(str self, str affix) -> str": "removeprefix removesuffix",
    "(str self, str old, str new, int count=-1) -> str": "replace",
    "(str self, Iterable(str) items) -> str": "join",
    "(str self, bool keepends=False) -> str[]": "splitlines",
    "(str self, int tabsize=8) -> str": "expandtabs",
    "(str self, int width) -> str": "zfill",
}
declare_methods("str", str, **{name: text for text, names in _SIGNATURES.items() for name in names.split()})
declare(
    "py::warn", warnings.warn, None, Effect.EXTERNAL, default="(str message, Any category=None, int stacklevel=1) -> ()"
)
declare("py::ord", ord, "ord({0})", default="(str c) -> int")


class _Shown:
    """A tensor or a dtype that formats itself as torch's does."""

    def __init__(self, value: Any, device: str | None = None) -> None:
        self.value, self.device = value, device

    def __repr__(self) -> str:
        if isinstance(self.value, np.dtype):
            return f"torch.{self.value.name}"
        return tensor_repr(self.value, self.device)

    def __format__(self, spec: str) -> str:
        is_number = isinstance(self.value, np.ndarray) and self.value.ndim == 0
        return format(self.value.item(), spec) if is_number else super().__format__(spec)

    def __float__(self) -> float:
        return float(self.value.item())


def _shown(value: Any) -> Any:
    if isinstance(value, CudaArray):
        return _Shown(value.download(), value.device)
    if isinstance(value, np.ndarray | np.dtype):
        return _Shown(value)
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(_shown, value))
    if type(value) is list:
        return list(map(_shown, value))
    return {key: _shown(item) for key, item in value.items()} if type(value) is dict else value


def _format(text: str, positional: Any, keywords: dict[str, Any]) -> str:
    return text.format(*_shown(positional), **_shown(keywords))


def _print(sep: str | None, end: str | None, flush: bool, values: Any) -> None:
    print(*_shown(values), sep=sep, end=end, flush=flush)


declare("py::str", lambda value: str(_shown(value)), default='(Any object="") -> str')
declare("py::repr", lambda value: repr(_shown(value)), default="(Any value) -> str")
declare("py::ascii", lambda value: ascii(_shown(value)), default="(Any value) -> str")
declare("py::format", lambda value, spec: format(_shown(value), spec), default='(Any value, str spec="") -> str')
declare("py::mod", lambda text, values: text % _shown(values), str="(str text, Any values) -> str")
declare("str::format", _format, default="(str self, Iterable(Any) positional, Dict(Any, Any) keywords) -> str")
declare(
    "py::print", _print, None, Effect.EXTERNAL, default="(str? sep, str? end, bool flush, Iterable(Any) values) -> ()"
)
