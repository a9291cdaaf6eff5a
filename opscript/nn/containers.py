"""Modules that hold modules or parameters, by position or by name."""

from __future__ import annotations

import operator
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, ClassVar, Self

from opscript.nn.module import Module
from opscript.nn.parameter import Parameter

__all__ = ["ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"]


class _Container(Module):
    _registry: ClassVar[str] = "_modules"

    @property
    def _items(self) -> dict[str, Any]:
        items: dict[str, Any] = vars(self)[self._registry]
        return items

    def _put(self, name: str, item: Any) -> None:
        if self._registry == "_modules":
            self.add_module(name, item)
        else:
            self.register_parameter(name, item if isinstance(item, Parameter | None) else Parameter(item))

    def __len__(self) -> int:
        return len(self._items)


class _List(_Container):
    def __iter__(self) -> Iterator[Any]:
        return iter(self._items.values())

    def _name_at(self, index: int) -> str:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"index {index} is out of range for {len(self)} items")
        return list(self._items)[index]

    def _refill(self, items: list[Any]) -> Self:
        """Number the items afresh."""
        self._items.clear()
        return self.extend(items)

    def _part(self, named: dict[str, Any]) -> Module:
        return type(self)().extend(named.values())

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._part(dict(list(self._items.items())[index]))
        return self._items[self._name_at(index)]

    def __setitem__(self, index: int, item: object) -> None:
        self._put(self._name_at(index), item)

    def __delitem__(self, index: int | slice) -> None:
        items = list(self)
        del items[index]
        self._refill(items)

    def append(self, item: object) -> Self:
        self._put(str(len(self)), item)
        return self

    def extend(self, items: Iterable[object]) -> Self:
        for item in list(items):
            self.append(item)
        return self

    __iadd__ = extend

    def insert(self, index: int, item: object) -> Self:
        *items, added = self.append(item)
        items.insert(index, added)
        return self._refill(items)

    def pop(self, key: int | slice) -> Any:
        item = self[key]
        del self[key]
        return item


class ModuleList(_List):
    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)

    def _part(self, named: dict[str, Any]) -> Module:
        return ModuleList(named.values())

    def __add__(self, other: Iterable[Module]) -> ModuleList:
        return ModuleList([*self, *other])


class ParameterList(_List):
    _registry = "_parameters"

    def __init__(self, values: Iterable[object] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)


class Sequential(_List):
    """Calls its modules in turn. They are numbered, or named by the keys of one dict."""

    def __init__(self, *args: Any) -> None:
        super().__init__()
        for name, module in args[0].items() if len(args) == 1 and isinstance(args[0], dict) else enumerate(args):
            self.add_module(str(name), module)

    def _part(self, named: dict[str, Any]) -> Module:
        return Sequential(named)

    def __add__(self, other: Sequential) -> Sequential:
        return Sequential(*self, *other)

    def __mul__(self, times: int) -> Sequential:
        return Sequential(*list(self) * times)

    __rmul__ = __mul__

    def forward(self, input):  # type: ignore[no-untyped-def]  # in a script it takes whatever its first module does
        for module in self:
            input = module(input)
        return input


class _Dict(_Container):
    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __setitem__(self, key: str, item: object) -> None:
        self._put(key, item)

    def __delitem__(self, key: str) -> None:
        del self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __contains__(self, key: str) -> bool:
        return key in self._items

    def keys(self) -> KeysView[str]:
        return self._items.keys()

    def values(self) -> ValuesView[Any]:
        return self._items.values()

    def items(self) -> ItemsView[str, Any]:
        return self._items.items()

    def pop(self, key: str) -> Any:
        return self._items.pop(key)

    def clear(self) -> None:
        self._items.clear()

    def update(self, items: Any) -> None:
        for key, item in dict(items).items():
            self[key] = item


class ModuleDict(_Dict):
    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        super().__init__()
        self.update(modules or {})


class ParameterDict(_Dict):
    _registry = "_parameters"

    def __init__(self, parameters: Any = None) -> None:
        super().__init__()
        self.update(parameters or {})

    def update(self, items: Any) -> None:
        """As in torch, a plain dict goes in by the order of its keys."""
        super().update(sorted(items.items()) if type(items) is dict else items)

    def get(self, key: str, default: object = None) -> Any:
        return self._items.get(key, default)
