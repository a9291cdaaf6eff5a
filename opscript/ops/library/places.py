"""Where something was defined, and whether a second definition is a mistake or the same code run again."""

from __future__ import annotations

import inspect
from typing import NamedTuple


class Place(NamedTuple):
    filename: str
    line: int
    module: str
    run: object = None  # the run of the module or notebook cell that led here; None once that has ended

    def __str__(self) -> str:
        return f"{self.filename}:{self.line}"

    def may_replace(self, earlier: Place) -> bool:
        """Whether this is the same line again, a reloaded module or another cell of the same notebook."""
        rerun = self.module == earlier.module and self.run is not None and self.run != earlier.run
        return rerun or self[:2] == earlier[:2]


def caller() -> Place:
    """The nearest place on the stack that is outside opscript."""
    frame = inspect.currentframe()
    while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "opscript":
        frame = frame.f_back
    assert frame is not None
    scope, place = frame.f_globals, Place(frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", ""))
    while frame and not (frame.f_globals is scope and frame.f_code.co_name == "<module>"):
        frame = frame.f_back
    if frame is None:
        return place
    # IPython compiles each statement of a cell apart, but gives each cell a file name of its own.
    return place._replace(run=frame.f_code.co_filename if "get_ipython" in scope else _Run(frame.f_code))


class _Run:
    """Equal only for one and the same code object. Code objects themselves compare by content."""

    def __init__(self, code: object) -> None:
        self.code = code

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Run) and other.code is self.code
