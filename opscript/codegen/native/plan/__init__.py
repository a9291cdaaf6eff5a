"""The plan of a native function: memory, loop nests over it, and the scalar code and control flow around them.

It says what is computed and in which order, and knows no processor and no host.
"""

from opscript.codegen.native.plan.checks import Cause, Check, Failure
from opscript.codegen.native.plan.nests import (
    Compaction,
    Fold,
    Loop,
    Map,
    Nest,
    Reduction,
    Scan,
    Scatter,
    Sort,
    Store,
    TopK,
)
from opscript.codegen.native.plan.steps import (
    Assign,
    Borrow,
    Branch,
    Compute,
    Foreign,
    Grow,
    Jump,
    Label,
    Let,
    Move,
    Plan,
    Put,
    Return,
    Scope,
    Step,
    all_steps,
    bodies,
    touched,
)
from opscript.codegen.native.plan.storage import (
    Home,
    Storage,
    as_size,
    index_symbol,
    panels_along,
    stride_along,
)
from opscript.codegen.native.plan.values import (
    ArrayResult,
    BlankResult,
    ListResult,
    ObjectResult,
    RangeResult,
    Result,
    SequenceResult,
)
from opscript.codegen.native.signature import dense_strides

# fmt: off
__all__ = [
    "ArrayResult", "Assign", "BlankResult", "Borrow", "Branch", "Cause", "Check", "Compaction", "Compute", "Failure",
    "Fold", "Foreign", "Grow", "Home", "Jump", "Label", "Let", "ListResult", "Loop", "Map", "Move", "Nest",
    "ObjectResult", "Plan", "Put", "RangeResult", "Reduction", "Result", "Return", "Scan", "Scatter", "Scope",
    "SequenceResult", "Sort", "Step", "Storage", "Store", "TopK", "all_steps", "as_size", "bodies",
    "dense_strides", "index_symbol", "panels_along", "stride_along", "touched",
]
# fmt: on
