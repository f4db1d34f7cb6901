// Percentile pruning by radix select: find each row's threshold, most significant digit first, then apply it.
//
// Floats are handled only as bit patterns, so one source serves float32 and float16 with no headers.
// launch.py plans the launches, and defines WORD_BITS, ITEMS_PER_THREAD, MAX_THREADS, TILE_THREADS and
// TILE_DIGIT_BITS.

#if WORD_BITS == 32
typedef unsigned Word;
constexpr unsigned INFINITY_BITS = 0x7F800000u;
#else
typedef unsigned short Word;
constexpr unsigned INFINITY_BITS = 0x7C00u;
#endif
constexpr unsigned SIGN_BIT = 1u << (WORD_BITS - 1);
constexpr unsigned NAN_KEY = SIGN_BIT | (SIGN_BIT - 1);  // also a NaN when read as a word
constexpr unsigned WARP_SIZE = 32;
constexpr unsigned ROW_DIGIT_BITS = 8;

// The resolved high bits of the threshold's key, and its rank among the keys with that prefix.
struct Selection {
    unsigned prefix, rank;
};

// The global-memory state of one tiled row, which all of its blocks update.
struct RowState {
    Selection selection;
    unsigned finished_block_count;
    unsigned histogram[1 << TILE_DIGIT_BITS];
};

// The layout must match KernelParams in launch.py.
struct KernelParams {
    const Word* x;
    const Word* fill;  // null: zeros
    const int* gate;   // one per image; null: all true. Not bool, which TensorRT plugins cannot take
    Word* output;      // may alias x
    RowState* row_states;
    unsigned row_length, rank, rows_per_image, tiles_per_row;
    unsigned remaining_bits;  // the number of unresolved low bits in the threshold's key
};

// An order-preserving map from floats to integers. +0 and -0 have the same key, and NaN has the largest.
__device__ inline unsigned to_radix_key(Word word) {
    const unsigned magnitude = word & (SIGN_BIT - 1);
    if (magnitude > INFINITY_BITS) return NAN_KEY;
    return word & SIGN_BIT ? SIGN_BIT - magnitude : SIGN_BIT + magnitude;
}

// One block's part of a row, held in registers: ITEMS_PER_THREAD words per thread, coalesced.
struct Tile {
    Word words[ITEMS_PER_THREAD];
    unsigned long long start;
    unsigned row, remaining_length;  // the number of values from `start` to the end of the row

    __device__ explicit Tile(const KernelParams& params) {
        row = blockIdx.x / params.tiles_per_row;
        const unsigned offset = blockIdx.x % params.tiles_per_row * blockDim.x * ITEMS_PER_THREAD;
        start = (unsigned long long)row * params.row_length + offset;
        remaining_length = params.row_length - offset;
    }

    __device__ bool is_enabled(const KernelParams& params) const {
        return !params.gate || params.gate[row / params.rows_per_image];
    }

    // Pads with NaN, which sorts last and therefore changes no rank.
    __device__ void load_words(const KernelParams& params) {
#pragma unroll
        for (unsigned item = 0; item < ITEMS_PER_THREAD; ++item) {
            const unsigned index = item * blockDim.x + threadIdx.x;
            words[item] = index < remaining_length ? params.x[start + index] : NAN_KEY;
        }
    }

    // `threshold` is a key, so 0 prunes nothing.
    __device__ void store_pruned(const KernelParams& params, unsigned threshold) {
        if (threshold == NAN_KEY) threshold = 0;
        // All loads come before any store, which the compiler could not otherwise reorder.
#pragma unroll
        for (unsigned item = 0; item < ITEMS_PER_THREAD; ++item) {
            const unsigned index = item * blockDim.x + threadIdx.x;
            if (to_radix_key(words[item]) < threshold)
                words[item] = params.fill ? params.fill[start + index] : 0;
        }
#pragma unroll
        for (unsigned item = 0; item < ITEMS_PER_THREAD; ++item) {
            const unsigned index = item * blockDim.x + threadIdx.x;
            if (index < remaining_length) params.output[start + index] = words[item];
        }
    }
};

// The next digit of the key: the highest min(BITS, remaining_bits) unresolved bits.
template <unsigned BITS>
struct Digit {
    static constexpr unsigned BIN_COUNT = 1u << BITS;
    unsigned shift, radix;

    __device__ explicit Digit(unsigned remaining_bits) {
        shift = remaining_bits > BITS ? remaining_bits - BITS : 0;
        radix = 1u << (remaining_bits - shift);
    }

    // Builds the histogram of this digit over the keys that start with `prefix`.
    __device__ void build_histogram(const Tile& tile, unsigned prefix, unsigned* histogram) const {
        for (unsigned bin = threadIdx.x; bin < BIN_COUNT; bin += blockDim.x) histogram[bin] = 0;
        __syncthreads();
#pragma unroll
        for (unsigned item = 0; item < ITEMS_PER_THREAD; ++item) {
            const unsigned digit = (to_radix_key(tile.words[item]) ^ prefix) >> shift;
            if (digit < radix) atomicAdd(&histogram[digit], 1u);
        }
        __syncthreads();
    }

    // Warp 0 finds the bin that contains `selection.rank` by a prefix sum, and one lane writes `next`.
    __device__ void select_bin(const unsigned* histogram, Selection selection, Selection* next) const {
        if (threadIdx.x >= WARP_SIZE) return;
        constexpr unsigned BINS_PER_LANE = BIN_COUNT / WARP_SIZE;
        const unsigned lane = threadIdx.x;
        unsigned bin = lane * BINS_PER_LANE, lane_sum = 0;
        // The offset by `lane` avoids shared-memory bank conflicts.
        for (unsigned i = 0; i < BINS_PER_LANE; ++i) lane_sum += histogram[bin + (i + lane) % BINS_PER_LANE];
        unsigned inclusive_sum = lane_sum;
        for (unsigned distance = 1; distance < WARP_SIZE; distance *= 2) {
            const unsigned preceding_sum = __shfl_up_sync(0xFFFFFFFFu, inclusive_sum, distance);
            if (lane >= distance) inclusive_sum += preceding_sum;
        }
        if (selection.rank < inclusive_sum - lane_sum || selection.rank >= inclusive_sum) return;
        unsigned rank = selection.rank - (inclusive_sum - lane_sum);
        while (rank >= histogram[bin]) rank -= histogram[bin++];
        *next = Selection{selection.prefix | bin << shift, rank};
    }
};

// A row that fits in one block's registers: one read and one write.
extern "C" __global__ void __launch_bounds__(MAX_THREADS) prune_rows(KernelParams params) {
    __shared__ unsigned histogram[1 << ROW_DIGIT_BITS];
    __shared__ Selection next_selection;
    Tile tile(params);
    tile.load_words(params);
    Selection selection{0, params.rank};
    if (tile.is_enabled(params)) {
        for (unsigned remaining_bits = WORD_BITS; remaining_bits > 0; remaining_bits -= ROW_DIGIT_BITS) {
            const Digit<ROW_DIGIT_BITS> digit(remaining_bits);
            digit.build_histogram(tile, selection.prefix, histogram);
            digit.select_bin(histogram, selection, &next_selection);
            __syncthreads();
            selection = next_selection;
        }
    }
    tile.store_pruned(params, selection.prefix);
}

// Longer rows are split into tiles, so that a few rows still occupy every multiprocessor:
// reset_rows, then select_tiles once per digit, then prune_tiles.
extern "C" __global__ void reset_rows(KernelParams params) {
    RowState& state = params.row_states[blockIdx.x];
    for (unsigned bin = threadIdx.x; bin < 1 << TILE_DIGIT_BITS; bin += blockDim.x) state.histogram[bin] = 0;
    if (threadIdx.x == 0) {
        state.selection = Selection{0, params.rank};
        state.finished_block_count = 0;
    }
}

extern "C" __global__ void __launch_bounds__(TILE_THREADS) select_tiles(KernelParams params) {
    __shared__ unsigned histogram[1 << TILE_DIGIT_BITS];
    __shared__ bool is_last_block;
    Tile tile(params);
    if (!tile.is_enabled(params)) return;
    tile.load_words(params);
    RowState& state = params.row_states[tile.row];
    const Selection selection = state.selection;
    const Digit<TILE_DIGIT_BITS> digit(params.remaining_bits);
    digit.build_histogram(tile, selection.prefix, histogram);
    for (unsigned bin = threadIdx.x; bin < digit.BIN_COUNT; bin += blockDim.x) {
        if (histogram[bin]) atomicAdd(&state.histogram[bin], histogram[bin]);
    }

    // The row's last block to finish selects the bin, and zeroes the counters for the next digit.
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0)
        is_last_block =
            atomicInc(&state.finished_block_count, params.tiles_per_row - 1) == params.tiles_per_row - 1;
    __syncthreads();
    if (!is_last_block) return;
    __threadfence();
    for (unsigned bin = threadIdx.x; bin < digit.BIN_COUNT; bin += blockDim.x) {
        histogram[bin] = atomicExch(&state.histogram[bin], 0u);
    }
    __syncthreads();
    digit.select_bin(histogram, selection, &state.selection);
}

extern "C" __global__ void __launch_bounds__(TILE_THREADS) prune_tiles(KernelParams params) {
    Tile tile(params);
    tile.load_words(params);
    tile.store_pruned(params, params.row_states[tile.row].selection.prefix);
}
