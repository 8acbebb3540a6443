// The positions that each row selects, as in sparse.rs.

constexpr int SCORED_POSITIONS = 64;
constexpr int SCORED_HEADS = 8;
constexpr int SELECTING_THREADS = 1024;
constexpr u32 SPOILT = ~0u;

struct Index {
    const float* const* pages;
    const float *queries, *weights;
    // [rows, len] and [rows, count]
    u32 *ranks, *selected;
    int rows, visible, len, heads, page_width, key_start, key_width, count;
};

// In the order of the scores, with -0 equal to +0.
INLINE u32 index_rank(float score) {
    u32 bits = __float_as_uint(score), magnitude = bits & 0x7fffffffu;
    return score != score ? SPOILT : bits >> 31 ? 0x80000000u - magnitude : 0x80000000u + magnitude;
}

// A block has some positions of one row. Four threads share a position, each with four lanes, as in the products.
KERNEL __launch_bounds__(4 * SCORED_POSITIONS) index_ranks(Index x) {
    int row = blockIdx.y, quad = threadIdx.x % 4 * 4;
    int position = blockIdx.x * SCORED_POSITIONS + threadIdx.x / 4, own = min(position, x.len - 1);
    const float* key = x.pages[own / PAGE_ROWS] + own % PAGE_ROWS * x.page_width + x.key_start;
    bool is_aligned = (x.page_width | x.key_start) % 4 == 0 && x.key_width % LANES == 0;
    auto four = [&](const float* values, int k) { return load_lanes(values, k, x.key_width, is_aligned); };
    float score = 0.0f;
    for (int first = 0; first < x.heads; first += SCORED_HEADS) {
        float4 chains[SCORED_HEADS] = {};
        for (int k = quad; k - quad < x.key_width; k += LANES) {
            float4 keys = four(key, k);
#pragma unroll
            for (int head = 0; head < SCORED_HEADS; head++) {
                float4 q = four(x.queries + (u64)(row * x.heads + min(first + head, x.heads - 1)) * x.key_width, k);
                fma_lanes(chains[head], keys, q);
            }
        }
#pragma unroll
        for (int head = 0; head < SCORED_HEADS; head++) {
            float product = add_lanes(chains[head]);
            if (first + head < x.heads) score = fmaf(x.weights[row * x.heads + first + head], product < 0.0f ? 0.0f : product, score);
        }
    }
    if (quad == 0 && position < x.len) x.ranks[(u64)row * x.len + position] = index_rank(score);
}

// The sum over all earlier threads of the block.
INLINE u32 sum_before(u32 own) {
    __shared__ u32 sums[SELECTING_THREADS];
    u32 total = own;
    for (int distance = 1; distance < SELECTING_THREADS; distance *= 2) {
        sums[threadIdx.x] = total;
        __syncthreads();
        if (threadIdx.x >= distance) total += sums[threadIdx.x - distance];
        __syncthreads();
    }
    return total - own;
}

// A block for each row. It finds the lowest rank that is selected, a byte at a time, and then lists the positions.
KERNEL __launch_bounds__(SELECTING_THREADS) select_positions(Index x) {
    __shared__ u32 counts[256], cut, ties;
    const u32* ranks = x.ranks + (u64)blockIdx.x * x.len;
    u32* selected = x.selected + (u64)blockIdx.x * x.count;
    int visible = x.visible + blockIdx.x, is_spoilt = 0;
    if (threadIdx.x == 0) cut = 0, ties = x.count;
    for (int shift = 24; shift >= 0; shift -= 8) {
        if (threadIdx.x < 256) counts[threadIdx.x] = 0;
        __syncthreads();
        u32 known = cut, wanted = ties;
        for (int at = threadIdx.x; at < visible; at += SELECTING_THREADS) {
            u32 rank = ranks[at];
            is_spoilt |= rank == SPOILT;
            if ((rank ^ known) >> shift < 256) atomicAdd(&counts[rank >> shift & 255], 1u);
        }
        __syncthreads();
        // The first thread has the highest byte.
        u32 own = threadIdx.x < 256 ? counts[255 - threadIdx.x] : 0, above = sum_before(own);
        if (above < wanted && wanted <= above + own) cut = known | (255 - threadIdx.x) << shift, ties = wanted - above;
    }
    if (__syncthreads_or(is_spoilt)) {
        for (int at = threadIdx.x; at < x.count; at += SELECTING_THREADS) selected[at] = SPOILT;
        return;
    }
    // Each thread has a run of positions. Of those that tie at the cut, the earliest are taken.
    int run = (visible + SELECTING_THREADS - 1) / SELECTING_THREADS;
    int first = threadIdx.x * run, end = min(visible, first + run);
    u32 better = 0, tied = 0;
    for (int at = first; at < end; at++) better += ranks[at] > cut, tied += ranks[at] == cut;
    better = sum_before(better);
    tied = sum_before(tied);
    u32 place = better + min(tied, ties);
    for (int at = first; at < end; at++)
        if (ranks[at] > cut || (ranks[at] == cut && tied++ < ties)) selected[place++] = at;
}

// Fills the page that has each row's selection from its `first` position on.
KERNEL gather_selected(u64 count, float* page, Index x, int first, int width) {
    u64 i = thread_index();
    int place = first + i / width % PAGE_ROWS;
    if (i >= count || place >= x.count) return;
    u32 position = x.selected[i / width / PAGE_ROWS * x.count + place];
    page[i] = position == SPOILT ? __uint_as_float(0x7fc00000u) : x.pages[position / PAGE_ROWS][position % PAGE_ROWS * x.page_width + i % width];
}
