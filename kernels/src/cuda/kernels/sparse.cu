// The positions that each row selects, as in sparse.rs.

constexpr int SCORED_POSITIONS = 128;
constexpr int SCORED_HEADS = 8;
// K3.1's, of one row.
constexpr int STAGED_QUERY_VALUES = 32 * 128;
constexpr int SELECTING_THREADS = 1024;
// The loads that a selecting thread has under way.
constexpr int RANKS_AHEAD = 8;
constexpr u32 SPOILT = ~0u;

struct Index {
    const float* const* pages;
    const float *queries, *weights;
    // [rows, len]
    u32* ranks;
    int len, heads, page_width, key_start, key_width, count;
};

// In the order of the scores, with -0 equal to +0.
INLINE u32 index_rank(float score) {
    u32 bits = __float_as_uint(score), magnitude = bits & 0x7fffffffu;
    return score != score ? SPOILT : bits >> 31 ? 0x80000000u - magnitude : 0x80000000u + magnitude;
}

// A block has some positions of one row. Four threads share two positions, each with four lanes, as in the products.
KERNEL __launch_bounds__(2 * SCORED_POSITIONS, 2) index_ranks(Index x) {
    int row = blockIdx.y, quad = threadIdx.x % 4 * 4, position = blockIdx.x * SCORED_POSITIONS + threadIdx.x / 4 * 2;
    auto key_at = [&](int own) { return x.pages[own / PAGE_ROWS] + own % PAGE_ROWS * x.page_width + x.key_start; };
    const float* keys[2] = {key_at(min(position, x.len - 1)), key_at(min(position + 1, x.len - 1))};
    // Two of the four finish the first position, and two the second.
    bool is_late = threadIdx.x & 2;
    float score = 0.0f;
    // Each call is compiled apart, so the aligned one has no branch between its loads.
    auto add_up = [&](const float* queries, bool is_aligned) {
        auto four = [&](const float* values, int k) { return load_lanes(values, k, x.key_width, is_aligned); };
        for (int first = 0; first < x.heads; first += SCORED_HEADS) {
            float4 chains[2][SCORED_HEADS] = {};
#pragma unroll 2
            for (int k = quad; k - quad < x.key_width; k += LANES) {
                float4 early = four(keys[0], k), late = four(keys[1], k);
#pragma unroll
                for (int head = 0; head < SCORED_HEADS; head++) {
                    float4 q = four(queries + min(first + head, x.heads - 1) * x.key_width, k);
                    fma_lanes(chains[0][head], early, q);
                    fma_lanes(chains[1][head], late, q);
                }
            }
#pragma unroll
            for (int head = 0; head < SCORED_HEADS; head++) {
                float product = add_lanes_of_two(chains[0][head], chains[1][head]);
                if (first + head < x.heads) score = fmaf(x.weights[row * x.heads + first + head], product < 0.0f ? 0.0f : product, score);
            }
        }
    };
    __shared__ __align__(16) float staged[STAGED_QUERY_VALUES];
    const float* queries = x.queries + (u64)row * x.heads * x.key_width;
    if ((x.page_width | x.key_start) % 4 == 0 && x.key_width % LANES == 0 && x.heads * x.key_width <= STAGED_QUERY_VALUES) {
#pragma unroll 4
        for (int at = 4 * threadIdx.x; at < x.heads * x.key_width; at += 8 * SCORED_POSITIONS) *(float4*)&staged[at] = *(const float4*)&queries[at];
        __syncthreads();
        add_up(staged, true);
    } else {
        add_up(queries, false);
    }
    if (threadIdx.x % 2 == 0 && position + is_late < x.len) x.ranks[(u64)row * x.len + position + is_late] = index_rank(score);
}

// The sum over this thread and the earlier ones of its warp.
INLINE u32 running_sum(u32 total) {
    for (int distance = 1, lane = threadIdx.x % 32; distance < 32; distance *= 2) {
        u32 earlier = __shfl_sync(~0u, total, max(lane - distance, 0));
        if (lane >= distance) total += earlier;
    }
    return total;
}

// The sum over all earlier threads of the block, which has 32 warps.
INLINE u32 sum_before(u32 own) {
    __shared__ u32 by_warp[32];
    u32 within = running_sum(own);
    if (threadIdx.x % 32 == 31) by_warp[threadIdx.x / 32] = within;
    __syncthreads();
    u32 warp_sum = by_warp[threadIdx.x % 32];
    __syncthreads();
    return __shfl_sync(~0u, running_sum(warp_sum) - warp_sum, threadIdx.x / 32) + within - own;
}

// Each warp goes through a run of the positions, 32 at a time. All its threads visit, also those past the end.
template <class Visit>
INLINE void for_ranks(const u32* ranks, int visible, Visit visit) {
    int run = (visible + SELECTING_THREADS - 1) / SELECTING_THREADS * 32;
    int start = threadIdx.x / 32 * run, end = min(visible, start + run), lane = threadIdx.x % 32;
    for (int first = start; first < end; first += 32 * RANKS_AHEAD) {
        u32 own[RANKS_AHEAD];
#pragma unroll
        for (int i = 0; i < RANKS_AHEAD; i++) own[i] = ranks[min(first + 32 * i + lane, end - 1)];
#pragma unroll
        for (int i = 0; i < RANKS_AHEAD; i++) visit(first + 32 * i + lane, own[i], first + 32 * i + lane < end);
    }
}

// Each row's candidates are cut into parts, and the best of each part are listed, rising.
struct Selection {
    // [rows, pitch]. Without `positions`, a candidate's is its place.
    const u32 *ranks, *positions;
    // [rows, parts, count]
    u32 *best_ranks, *best_positions;
    // The first row has `visible` candidates, and each row `growth` more.
    int pitch, visible, growth, count;
};

// A block for each part of each row. It finds the lowest rank that is selected, a byte at a time, and then lists them.
KERNEL __launch_bounds__(SELECTING_THREADS) select_positions(Selection x) {
    __shared__ u32 counts[256], cut, ties;
    int row = blockIdx.y, start = x.visible / gridDim.x * blockIdx.x, is_spoilt = 0;
    int visible = blockIdx.x + 1 < gridDim.x ? x.visible / gridDim.x : x.visible + x.growth * row - start;
    u64 first = (u64)row * x.pitch + start, first_best = ((u64)row * gridDim.x + blockIdx.x) * x.count;
    const u32* ranks = x.ranks + first;
    auto list = [&](int place, u32 rank, u32 position) { x.best_ranks[first_best + place] = rank, x.best_positions[first_best + place] = position; };
    if (threadIdx.x == 0) cut = 0, ties = x.count;
    for (int shift = 24; shift >= 0; shift -= 8) {
        if (threadIdx.x < 256) counts[threadIdx.x] = 0;
        __syncthreads();
        u32 known = cut, wanted = ties;
        for_ranks(ranks, visible, [&](int, u32 rank, bool is_seen) {
            is_spoilt |= rank == SPOILT;
            if (is_seen && (rank ^ known) >> shift < 256) atomicAdd(&counts[rank >> shift & 255], 1u);
        });
        __syncthreads();
        // The first thread has the highest byte.
        u32 own = threadIdx.x < 256 ? counts[255 - threadIdx.x] : 0, above = sum_before(own);
        bool has_cut = above < wanted && wanted <= above + own;
        if (has_cut) cut = known | (255 - threadIdx.x) << shift, ties = wanted - above;
        // If all that start so are wanted, their further bytes don't matter.
        if (__syncthreads_or(has_cut && wanted == above + own)) break;
    }
    if (__syncthreads_or(is_spoilt)) {
        for (int at = threadIdx.x; at < x.count; at += SELECTING_THREADS) list(at, SPOILT, SPOILT);
        return;
    }
    // Of those that tie at the cut, the earliest are taken.
    u32 lowest = cut, taken_ties = ties, better = 0, tied = 0, earlier_lanes = (1u << threadIdx.x % 32) - 1;
    for_ranks(ranks, visible, [&](int, u32 rank, bool is_seen) { better += is_seen && rank > lowest, tied += is_seen && rank == lowest; });
    better = __shfl_sync(~0u, sum_before(better), 0);
    tied = __shfl_sync(~0u, sum_before(tied), 0);
    for_ranks(ranks, visible, [&](int at, u32 rank, bool is_seen) {
        u32 are_better = __ballot_sync(~0u, is_seen && rank > lowest), are_tied = __ballot_sync(~0u, is_seen && rank == lowest);
        u32 tied_before = tied + __popc(are_tied & earlier_lanes);
        if (is_seen && (rank > lowest || (rank == lowest && tied_before < taken_ties)))
            list(better + __popc(are_better & earlier_lanes) + min(tied_before, taken_ties), rank, start + at);
        better += __popc(are_better), tied += __popc(are_tied);
    });
    __syncthreads();
    for (int at = threadIdx.x; x.positions && at < x.count; at += SELECTING_THREADS)
        x.best_positions[first_best + at] = x.positions[(u64)row * x.pitch + x.best_positions[first_best + at]];
}

// A block for each place in each row's selection. The gathered pages have a group for each row.
KERNEL gather_selected(float* const* pages, const u32* selected, Index x, int width) {
    int place = blockIdx.x, row = blockIdx.y;
    u32 position = selected[(u64)row * x.count + place];
    float* out = pages[place / PAGE_ROWS] + (row * PAGE_ROWS + place % PAGE_ROWS) * width;
    const float* source = position == SPOILT ? nullptr : x.pages[position / PAGE_ROWS] + position % PAGE_ROWS * x.page_width;
#pragma unroll 3
    for (int column = threadIdx.x; column < width; column += blockDim.x) out[column] = source ? __ldg(source + column) : __uint_as_float(0x7fc00000u);
}
