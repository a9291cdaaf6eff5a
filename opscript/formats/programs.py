"""A model as one flat graph, which takes the model's tensors first and then its arguments."""

from __future__ import annotations

import inspect
from enum import Enum, auto
from typing import NamedTuple

from attrs import Factory, frozen

from opscript.ir import Graph
from opscript.types import Array


class Role(Enum):
    """What a tensor is to its module."""

    PARAMETER = auto()
    BUFFER = auto()
    NON_PERSISTENT_BUFFER = auto()  # a buffer that a state dict leaves out
    ATTRIBUTE = auto()


class StateEntry(NamedTuple):
    name: str  # dotted, through the submodules
    tensor: Array
    role: Role


@frozen
class Program:
    graph: Graph  # its first inputs are the entries of `state`
    signature: inspect.Signature  # of the other inputs
    state: list[StateEntry]
    missing_operators: set[str] = Factory(set)
