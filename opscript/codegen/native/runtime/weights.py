"""Arrays that are worked out from frozen ones, such as packed weights. A process holds each once."""

from __future__ import annotations

import hashlib
import weakref

from opscript.codegen.native.runtime import keys
from opscript.types import Array
from opscript.types.memory import address_of, owner_of

_BY_NAME: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()


def name_of(array: Array, block: bytes | None) -> str:
    """Equal only for equal elements at equal offsets. `block` is what `cache.settle` says of the array."""
    if block is None:
        distinct = array[(..., *(slice(None if step else 1) for step in array.strides))]
        content = hashlib.sha256(distinct.ravel("K").view("u1").data).digest()
    else:
        content = b"%s %d" % (block, address_of(array) - address_of(owner_of(array)))
    return keys.digest(content, array.itemsize, array.shape, array.strides)


def shared(name: str, array: Array) -> Array:
    """The array of this name that some code has already, or else this one."""
    return _BY_NAME.setdefault(name, array)


def names_by_id() -> dict[int, str]:
    return {id(array): name for name, array in _BY_NAME.copy().items()}
