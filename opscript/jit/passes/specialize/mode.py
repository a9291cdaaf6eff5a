"""What a run of the partial evaluator is for."""

from enum import Enum, auto


class Mode(Enum):
    # Inline calls and fold constants. Types stay as they are declared.
    INLINE = auto()
    # Also work out types, sizes and the items of lists. The new graph does the same for every input of its types.
    INFER = auto()
    # Also rely on numbers being exactly of their types, on guards that an example call passes, and on bailing out.
    NATIVE = auto()

    @property
    def infers(self) -> bool:
        return self is not Mode.INLINE
