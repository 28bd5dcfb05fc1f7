"""The constants that were fitted to a CPU. Kernels take them from here, and keep none."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Costs:
    """For one family of CPUs. Times are in cycles of one core."""

    # The core, for each cycle.
    multiplies: float  # of whole vectors, each with its addition
    two_step_multiplies: float  # of integers, where the addition is an instruction of its own
    loads: int
    l2_bytes: int
    memory_bytes: int
    packed_bytes: int  # of weights, with their scaling
    multiply_latency: int
    address_registers: int  # that a tile can spare for its rows
    prefetch_streams: int  # that the hardware follows well
    memory_streams: int  # that a core must read side by side to get all of memory's bandwidth
    prefetch_distance: int  # in bytes, for weights that are read once

    # Winograd's inner product pays where vectors can be added while the multipliers are busy.
    has_separate_adders: bool
    paired_operations: float  # additions and multiplications in a cycle
    paired_instructions: float  # the same, with the loads
    paired_least_work: int
    paired_margin: float  # the share of the direct form's predicted time that it must beat

    # Strassen's method.
    strassen_margin: float  # as `paired_margin`. 0 where it has not been measured to pay
    strassen_mc: int  # most rows in a block
    strassen_vectors: tuple[int, ...]  # of a tile. Fewer wait for the rows, and more shorten KC
    strassen_start_steps: float  # for each tile, in each block of the depth
    strassen_sums: tuple[float, float, float]  # for each vector of rows, weights and results

    # Threads and tasks.
    thread_work: int  # less than this does not repay waking a thread
    waiting_thread_work: int  # nor this calling on one that has just ended another kernel
    launch: int  # of a second kernel
    product_task: int  # a shorter task spends too much on its start
    stencil_task: int
    task_elements: int  # that a task of a streaming kernel should move
    block_start_rows: int  # what reading the weights once more costs a block, in rows of work
    product_tasks_per_thread: int
    depthwise_tasks_per_thread: int
    gradient_tasks_per_thread: int

    # Products.
    tile_start_steps: int  # what starting and finishing a tile costs, in its steps
    shallow_steps: int  # after so few, waiting for the epilogue's operands would show
    cached_mc: int  # most rows in a block, against weights that stay in L2
    streamed_mc: tuple[int, int]  # the fewest and most against larger ones
    variable_kc: tuple[int, int]  # the fewest and most steps in a block of weights that change
    few_rows: int  # up to here, reading weights costs more than unpacking them for each tile
    widening_rows: int  # from here, bf16 weights are widened ahead of the tiles, not in each
    chain_rows: int  # from here, bytes repay the measuring that lets them add up in 16 bits
    many_rows: int  # past this, several blocks of rows would each pack the same weights
    split_k_depth: int  # that repays a second kernel
    split_k_sums: int  # for each thread, under which there are too few to share
    split_k_task_sums: int  # that make a task of their own
    attention_task_tiles: int
    attention_panel_wait: float  # for keys that come from L2, in rows of work
    attention_gradient_rows: int  # in a block, whose scores are kept whole
    attention_split_rows: int  # what sharing a head with other tasks costs each, in rows of work

    # Convolutions.
    winograd_tiles: tuple[int, int]  # in a block: few stay in L2, many hide large weights' trip
    winograd_transform: float  # for each vector
    winograd_margin: float
    int8_winograd_margin: float  # against chains, whose model takes the longest for granted
    narrow_group: int  # weights of a group at one tap, up to which it runs as depthwise
    phase_rows: int  # with fewer, reading a phase's weights takes longer than using them
    gradient_block_pixels: int
    gradient_channels: int  # most in a slice whose sums stay in L2

    # Stencils.
    stencil_line: int
    gather_lane: float
    scatter_lane: float
    permute: float
    stencil_store: float
    two_pass_margin: float

    # Reductions.
    column_vectors: int  # side by side, that each thread needs to stream well
    reduction_chains: int  # independent partial results, to hide an instruction's latency

    # Below these sizes XLA is as fast.
    least_products: int  # multiplications
    least_chain: int  # elements; from here XLA may wake threads, which takes longer than the work
    least_reduction: int
    least_norm: int  # of rows, for which XLA takes several launches
    least_passes: int  # for work that takes several kernels, or one with several parts


ZEN5 = Costs(
    multiplies=2,
    two_step_multiplies=1.6,
    loads=2,
    l2_bytes=32,
    memory_bytes=7,
    packed_bytes=5,
    multiply_latency=5,
    address_registers=8,
    prefetch_streams=8,
    memory_streams=4,
    prefetch_distance=4096,
    has_separate_adders=True,
    paired_operations=4,
    paired_instructions=5.5,
    paired_least_work=150_000,
    paired_margin=0.93,
    strassen_margin=0,
    strassen_mc=264,
    strassen_vectors=(3, 4),
    strassen_start_steps=2,
    strassen_sums=(8, 3, 6),
    thread_work=30_000,
    waiting_thread_work=6_000,
    launch=20_000,
    product_task=20_000,
    stencil_task=10_000,
    task_elements=1 << 15,
    block_start_rows=4,
    product_tasks_per_thread=32,
    depthwise_tasks_per_thread=8,
    gradient_tasks_per_thread=4,
    tile_start_steps=8,
    shallow_steps=128,
    cached_mc=96,
    streamed_mc=(128, 200),
    variable_kc=(32, 256),
    few_rows=8,
    widening_rows=32,
    chain_rows=3,
    many_rows=400,
    split_k_depth=8192,
    split_k_sums=512,
    split_k_task_sums=64,
    attention_task_tiles=16,
    attention_panel_wait=0.15,
    attention_gradient_rows=96,
    attention_split_rows=16,
    winograd_tiles=(16, 40),
    winograd_transform=3.5,
    winograd_margin=0.8,
    int8_winograd_margin=1.25,
    narrow_group=16,
    phase_rows=24,
    gradient_block_pixels=64,
    gradient_channels=128,
    stencil_line=10,
    gather_lane=1.5,
    scatter_lane=3,
    permute=1.5,
    stencil_store=4,
    two_pass_margin=0.8,
    column_vectors=64,
    reduction_chains=4,
    least_products=2048,
    least_chain=1 << 12,
    least_reduction=1 << 10,
    least_norm=1 << 8,
    least_passes=1 << 16,
)
# Paired products were measured to lose there. The constants that it shares are not fitted apart.
UNMEASURED = replace(ZEN5, has_separate_adders=False, gradient_channels=64, many_rows=200)
ZEN3 = replace(UNMEASURED, l2_bytes=22, strassen_margin=0.963, winograd_margin=0.87)
# Not measured either. These differ by the instruction set: rates are for vectors of 128 bits.
NEON = replace(UNMEASURED, multiplies=3, multiply_latency=4, address_registers=12)


@dataclass(frozen=True)
class Budgets:
    """The bytes that each kind of block may take, as shares of the caches."""

    small_rhs: int  # weights that are cheap to read again for each tile
    row_block: int  # of a reduction
    scores: float  # of one tile of attention
    strassen_sum: int  # of two quarters of the weights
    resident: int  # anything larger does not stay in L2 while a kernel works
    rhs_block: int
    lhs_block: float  # against weights that do not stay in L2
    small_lhs_block: float  # against those that do
    scratch_block: int  # weights, keys or sums that are packed or kept on the way
    kept_between_lines: int  # a depthwise chain's weights, or the sums of a gradient
    gradient_block: int
    column_block: int
    slab: int  # of a norm, past which its three passes take longer than two trips
    winograd_inputs: int
    winograd_weights: int  # past this, blocks grow to hide their trip from memory
    read_from_memory: int  # weights that change, and are past this, have left L3
    streaming: float  # a kernel's traffic, past which its stores bypass the caches

    @staticmethod
    def of(l1: int, l2: int, l3: int) -> "Budgets":
        return Budgets(
            small_rhs=3 * l1 // 2,
            row_block=l1 // 8,
            scores=l1 / 3,
            strassen_sum=l1 * 3 // 8,
            resident=l2 // 2,
            rhs_block=l2 * 2 // 5,
            lhs_block=l2 * 0.4,
            small_lhs_block=l2 / 8,
            scratch_block=l2 // 4,
            kept_between_lines=l2 // 3,
            gradient_block=l2 // 16,
            column_block=l2 // 8,
            slab=l2,
            winograd_inputs=l2,
            winograd_weights=3 * l2,
            read_from_memory=l3 // 4,
            streaming=1.5 * l3,
        )
