"""Carrying a user's operator to another process, which may not have defined it."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
import sys

from opscript.ops.library.definitions import DEFINITIONS, Definition, Implementation, Kernel, Slot
from opscript.ops.library.places import Place
from opscript.schema import parse_schema


class Carried:
    """Unpickling this defines the overloads of an operator. Put it in a pickle before whatever names the operator."""

    def __init__(self, name: str) -> None:
        self.definitions = [each for each in list(DEFINITIONS.values()) if each.schema.name == name]

    def __reduce__(self) -> tuple[object, ...]:
        modules, recipes = [], []
        for definition in self.definitions:
            implementations = definition.implementations
            places = [definition.place, *(each.place for each in implementations.values())]
            if all(map(_comes_with_import, places)):
                modules += [place.module for place in places]
            elif "cloudpickle" in sys.modules or all(_has_a_name(each.kernel) for each in implementations.values()):
                kernels = {slot: (kernel, _bare(place)) for slot, (kernel, place) in implementations.items()}
                recipes.append((str(definition.schema), _bare(definition.place), definition.pure, kernels))
        return _arrive, (list(dict.fromkeys(modules)), recipes)


def _comes_with_import(place: Place) -> bool:
    main = place.module in ("__main__", "__mp_main__")
    return place.run is not None and not main and getattr(sys.modules.get(place.module), "__spec__", None) is not None


def _has_a_name(kernel: Kernel) -> bool:
    if not inspect.isfunction(kernel):
        return True
    try:
        return pkgutil.resolve_name(f"{kernel.__module__}:{kernel.__qualname__}") is kernel
    except (AttributeError, ImportError, ValueError):
        return False


def _bare(place: Place) -> Place:
    return place._replace(run=None)


def _arrive(modules: list[str], recipes: list[tuple[str, Place, bool, dict[Slot, tuple[Kernel, Place]]]]) -> None:
    for module in modules:
        importlib.import_module(module)
    for text, place, pure, kernels in recipes:
        implementations = {slot: Implementation(*pair) for slot, pair in kernels.items()}
        Definition(parse_schema(text), place, pure, implementations).publish()
