"""The numbers behind the CPU's decisions. Work counts in instructions, and time in cycles."""

from typing import NamedTuple

from opscript.codegen.native.costs import Costs


class Tuning(NamedTuple):
    lowering: Costs = Costs(
        recomputed_instructions=4,
        sparse_ratio=16,
        sort_block_words=64,
        longest_selection=1 << 14,
        max_top=128,
        top_ratio=24,
        many_channels=16,
        many_terms=256,
        many_positions=512,
    )

    # What instructions cost, against a plain load.
    gathered_lane: float = 1.5
    scalar_instruction: float = 0.3
    transposed_vector: int = 6
    store: float = 1.25
    packed_vector: int = 8
    far_packed_vector: int = 24  # of an operand that outgrows the cache
    horizontal_fold: int = 16  # of a vector into one number
    tracked_position: int = 3  # a step of argmax
    sorted_key: int = 100
    jammed_load_share: float = 0.25  # the rows of a block share a load
    bytes_per_instruction: int = 16  # what the second-level cache delivers

    # Register blocks, by the instructions in a nest's body.
    trivial_body: int = 3
    short_body: int = 6  # up to here, the loop's own overhead shows
    jammed_body: int = 12  # a longer one needs the registers that more rows would take
    small_nest_body: int = 24  # a longer one is slow to compile unrolled, for a nest of little work
    transposed_body: int = 40  # a longer one hides the cost of a gather
    long_chain: int = 48  # past this, the processor cannot overlap one pass with the next by itself
    huge_body: int = 256
    interleaved_body: int = 400  # with all its rows
    worth_unrolling: int = 1 << 13  # elements
    long_loop: int = 8  # vectors
    chains: int = 4  # independent ones that keep the arithmetic units busy
    max_vectors: int = 6  # in a row of a product's block
    max_rows: int = 8
    max_narrow_rows: int = 12  # where a row is one vector
    unrolled_epilogue: int = 8  # a longer one is written once, in a loop over the rows of a block
    widest_transpose: int = 16  # lanes

    # One step of a product's block, in cycles.
    operations_per_cycle: int = 2  # multiply-adds, and as many loads
    multiply_add_latency: float = 5.6  # 4, and some slack: with just enough totals, no delay is ever made up
    streamed_bytes: int = 26  # in a cycle, from the second-level cache
    block_load: float = 0.05  # even where the loads are not the limit
    large_panel: float = 0.1  # the share that is lost for each time that panels overfill the cache
    split_line: float = 1.1  # the factor for a panel that ends within a cache line, which two tasks then share
    ragged_block: float = 1.02  # a last, smaller block is more code to compile, and counts by this factor

    # Winograd's convolution.
    transformed_vector: int = 5  # cycles, with its way through the caches
    far_bytes_per_cycle: int = 6  # one core's share of what main memory delivers
    winograd_thrift: float = 0.15  # larger filters must save time, by this power of their size
    winograd_gain: float = 1.2  # a smaller one is not worth the memory
    winograd_cycles: int = 200_000  # a shorter convolution is not worth the time to compile

    # Packing.
    min_reuse: int = 4
    min_panel_reuse: int = 24
    worth_packing: int = 1024  # elements
    first_level_bytes: int = 32768
    resident_bytes: int = 600_000  # this much of an operand stays in the second-level cache
    tall_rows: int = 192  # with this many for each core, it is the weights that are best read again and again
    far_elements: int = 1 << 16  # this many weights are unlikely to stay in a near cache from call to call
    sum_chunk: int = 16384  # elements that one run of accumulators adds up

    # Tiles and threads.
    parallel_cycles: int = 24_000  # below this, waking another thread costs more than it saves
    launch_cycles: int = 6_000  # for the threads to begin and to meet again
    uneven_tasks: float = 1.15  # nests may be parted if together they give one core this many times its share
    tile_cycles: int = 6_000
    cycles_per_shared_byte: float = 0.3  # a tile this long hides the fetching of what all tiles read
    tasks_per_core: int = 8  # with fewer, the last to finish keeps the others waiting
    few_squares: int = 3  # of a transposition, for each core
    max_tile_nests: int = 24
    short_loop: int = 64  # it fills its registers only together with the loop around it

    # The time to compile.
    unblocked_elements: int = 1 << 19  # what runs once on fewer is quicker to run than to compile in blocks
    unoptimised_elements: int = 1 << 20  # and on fewer than this, quicker to run than to optimise
    inlined_elements: int = 2048
    many_launches: int = 16
    unoptimised_launch: int = 300  # cycles
    unoptimised_step: int = 30
    share_per_launch: float = 0.0005  # of a call, which such code may take
    most_unoptimised_share: float = 0.1
