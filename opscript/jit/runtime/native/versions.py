"""The native versions of one function: compiling another, within limits, and chaining it to the rest."""

from __future__ import annotations

import contextlib
import copy
import gc
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from opscript import forks
from opscript.codegen.native.expressions import Unsupported
from opscript.codegen.native.hosts.cpython.context import ON_MISMATCH
from opscript.ir import Graph
from opscript.jit.runtime.native.cached import compile_native
from opscript.jit.runtime.native.outcomes import AlwaysRaises, Compiled, Obstacles
from opscript.jit.runtime.native.signatures import Description, History, kind_of
from opscript.jit.runtime.retargetable import Function

MAX_VERSIONS = 24  # of one function; further kinds of call run in Python
_MAX_VERSIONS_OF_A_KIND = 10
_MAX_SKIPS = 10_000
_BYTES_BETWEEN_COLLECTIONS = 32 << 20

Describe = Callable[[Sequence[object], History], Description]
Refusal = Unsupported | Obstacles


class NativeFault(RuntimeWarning):
    """The native compiler has a bug. The function still runs, in Python."""


class Chain:
    """Native versions, each passing the calls that do not fit it to the next.

    The oldest comes first, so that a call keeps the version, and so the very bits, that it first had.
    """

    def __init__(
        self, end: Function, on_failure: Function, install: Callable[[Function], None], defaults: tuple[object, ...]
    ) -> None:
        self._install, self._head = install, [end, on_failure, defaults]
        self._last: list[object] | None = None

    def append(self, compiled: Compiled) -> None:
        context = [*self._head, *compiled.objects[len(self._head) :]]
        builtin = compiled.code.bind(context)
        if self._last is None:
            self._install(builtin)
        else:
            self._last[ON_MISMATCH] = builtin
        self._last = context


class Versions:
    """`graph_for` gives the graph to compile for some arguments. `on_refusal` hears of those that stay in Python.

    The `bolder` descriptions are tried first, until one is not refused.
    """

    def __init__(
        self,
        name: str,
        graph_for: Callable[[Sequence[object]], Graph],
        describe: Describe = Description,
        on_refusal: Callable[[Hashable, Sequence[object], Refusal], None] = lambda *_: None,
        compile: Callable[[Graph, Description], Compiled] = compile_native,
        bolder: Sequence[Describe] = (),
    ) -> None:
        self._name, self._graph_for, self._on_refusal = name, graph_for, on_refusal
        self._compile_graph, self._describers = compile, [*bolder, describe]
        self._compiled: list[Compiled] = []
        self._chains: list[Chain] = []
        self._histories: dict[Hashable, History] = {}
        self._refused: set[Hashable] = set()
        self._raised = self._skips = 0
        self._lock = forks.new_lock()

    def __len__(self) -> int:
        return len(self._compiled)

    def __iter__(self) -> Iterator[Compiled]:
        return iter(self._compiled)

    def attach(self, chain: Chain) -> None:
        """Give a chain the versions so far, and all later ones."""
        with self._lock:
            self._chains.append(chain)
            for compiled in self._compiled:
                chain.append(compiled)

    def add(self, arguments: Sequence[object], describers: Sequence[Describe] = ()) -> bool:
        """Compile for arguments that fit no version. Returns whether this thread, or another, has made a new one."""
        kind, known = tuple(map(kind_of, arguments)), len(self)
        self._skips -= 1
        if self._skips < 0 and self._has_room(kind):  # a call that will compile nothing waits for no one
            with self._lock:
                if len(self) == known and self._has_room(kind):
                    self._compile(kind, arguments, describers or self._describers)
        return len(self) > known

    def offer(self, arguments: Sequence[object], describe: Describe) -> None:
        """Compile for arguments that are only a guess, and so hold no refusal against the calls."""
        kind = tuple(map(kind_of, arguments))
        with self._lock, contextlib.suppress(AlwaysRaises, Unsupported, Obstacles):
            if self._has_room(kind):
                self._keep(kind, *self._attempt(arguments, self._histories.get(kind, History()), [describe]))

    def excuses(self) -> Iterator[str]:
        """Why some calls have no version, though nothing in the graph stands in the way."""
        if self._raised:
            yield "the compiler expected it to raise an error"
        if len(self) + len(self._refused) >= MAX_VERSIONS:
            yield f"it has had the {MAX_VERSIONS} versions that a function may have"
        elif any(history.count >= _MAX_VERSIONS_OF_A_KIND for history in self._histories.values()):
            yield f"it has the {_MAX_VERSIONS_OF_A_KIND} versions that one set of dtypes and ranks may have"

    def _has_room(self, kind: Hashable) -> bool:
        if kind in self._refused or len(self) + len(self._refused) >= MAX_VERSIONS:
            return False
        return kind not in self._histories or self._histories[kind].count < _MAX_VERSIONS_OF_A_KIND

    def _compile(self, kind: Hashable, arguments: Sequence[object], describers: Sequence[Describe]) -> None:
        _collect_dropped_weights()
        try:
            compiled, history = self._attempt(arguments, self._histories.get(kind, History()), describers)
        except AlwaysRaises:  # other sizes of the same kind may be fine, but bad calls must not stay this dear
            self._raised = min(self._raised + 1, 20)
            self._skips = min(2**self._raised // 16, _MAX_SKIPS)
        except (Unsupported, Obstacles) as refusal:
            self._refuse(kind, arguments, refusal)
        except Exception as error:  # a fault of ours is no reason for the call to fail
            reason = f"opscript failed to compile it ({error!r})"
            warnings.warn(f"{self._name} runs in Python: {reason}", NativeFault, stacklevel=2)
            self._refuse(kind, arguments, Obstacles({None: reason}))
        else:
            self._keep(kind, compiled, history)

    def _keep(self, kind: Hashable, compiled: Compiled, history: History) -> None:
        self._histories[kind] = history
        for chain in self._chains:
            chain.append(compiled)
        self._compiled.append(compiled)
        _account_for(compiled)

    def _attempt(
        self, arguments: Sequence[object], past: History, describers: Sequence[Describe]
    ) -> tuple[Compiled, History]:
        history, (describe, *others) = copy.deepcopy(past), describers
        description = describe(arguments, history)
        try:
            return self._compile_graph(self._graph_for(arguments), description), history
        except Obstacles:
            if not others and not description.can_unroll:
                raise
        past.unrolls_lists |= not others
        return self._attempt(arguments, past, others or describers)

    def _refuse(self, kind: Hashable, arguments: Sequence[object], refusal: Refusal) -> None:
        self._on_refusal(kind, arguments, refusal)
        self._refused.add(kind)


_earlier_bytes = _latest_bytes = 0  # of weights, since the last collection


def _account_for(compiled: Compiled) -> None:
    global _latest_bytes
    _latest_bytes += sum(each.nbytes for each in compiled.objects if isinstance(each, np.ndarray))


def note_new_function() -> None:
    """Weights are dropped with a function, so those of one function's own regions call for no collection."""
    global _earlier_bytes, _latest_bytes
    _earlier_bytes, _latest_bytes = _earlier_bytes + _latest_bytes, 0


def _collect_dropped_weights() -> None:
    """Dropped code holds its weights in cycles. The collector counts objects, not bytes, and so would come too late."""
    global _earlier_bytes
    if _earlier_bytes > _BYTES_BETWEEN_COLLECTIONS and gc.isenabled():
        _earlier_bytes = 0
        gc.collect()
