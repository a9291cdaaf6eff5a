"""What lowering asks of a target, where there are two ways to compute one thing."""

import math
from typing import NamedTuple


class Costs(NamedTuple):
    recomputed_instructions: int  # computing this many again costs no more than storing and loading their result
    sparse_ratio: int  # picking one element in this many costs less than computing them all
    sort_block_words: int  # the 64-bit words that one step of a sort holds at once
    longest_selection: int  # a median of a longer row is not worth a whole sort
    max_top: int  # the most items that a `TopK` keeps
    top_ratio: int  # keeping one item in this many, or fewer, is quicker than sorting
    many_channels: float = math.inf  # from this many, a convolution is quickest with its channels innermost
    many_terms: int = 0  # with this many in each sum, even one convolution alone repays two transpositions
    many_positions: int = 0  # from this many, a convolution repays the rearranging of its weights on every call
