// Softmax attention over a paged cache, for queries that are few or in small groups.

constexpr int TILE_QUERIES = 4;
// K3's.
constexpr int STAGED_KEY_WIDTH = 576;
// The loads that a thread has under way as it goes down a column.
constexpr int VALUES_AHEAD = 32;

struct Attention {
    const float* const* pages;
    const float* queries;
    // For each (share, query): a sum for each column of the values, the maximum and the mass.
    float* sums;
    int len, rows, heads, groups, page_width, key_start, key_width, value_start, value_width, is_causal, pages_a_share;
    float scale;
};

// Takes in the next page. Gives the factors for what was summed before it, and for its own sums.
INLINE float2 merge(float2& mass, float2 page) {
    float most = page.x > mass.x ? page.x : mass.x, before = exponential(mass.x - most), own = exponential(page.x - most);
    mass = make_float2(most, fmaf(own, page.y, before * mass.y));
    return make_float2(before, own);
}

// A block has a few queries of one group, and a thread for each position of a page. It goes through all the pages, or, when
// there are too few queries to fill the card, takes just one and leaves the merging to `attention_means`.
KERNEL __launch_bounds__(PAGE_ROWS, 2) attention_sums(Attention a) {
    __shared__ __align__(16) float scores[TILE_QUERIES][PAGE_ROWS];
    __shared__ float2 masses[TILE_QUERIES], factors[TILE_QUERIES];
    int group_heads = a.heads / a.groups, per_group = a.rows * group_heads, group = blockIdx.z, position = threadIdx.x;
    int first = blockIdx.x * TILE_QUERIES, count = min(TILE_QUERIES, per_group - first), visible[TILE_QUERIES];
    const float* queries[TILE_QUERIES];
    float* sums[TILE_QUERIES];
    for (int q = 0; q < TILE_QUERIES; q++) {
        int query = min(first + q, per_group - 1);
        u64 place = (u64)(query / group_heads) * a.heads + group * group_heads + query % group_heads;
        visible[q] = a.len - (a.is_causal ? a.rows - 1 - query / group_heads : 0);
        queries[q] = a.queries + place * a.key_width;
        sums[q] = a.sums + ((u64)blockIdx.y * a.rows * a.heads + place) * (a.value_width + 2);
    }
    __shared__ __align__(16) float staged[TILE_QUERIES][STAGED_KEY_WIDTH];
    bool is_staged = (a.page_width | a.key_start) % 4 == 0 && a.key_width % LANES == 0 && a.key_width <= STAGED_KEY_WIDTH;
#pragma unroll
    for (int q = 0; q < TILE_QUERIES; q++)
        if (is_staged && 4 * position < a.key_width) *(float4*)&staged[q][4 * position] = *(const float4*)&queries[q][4 * position];
    __syncthreads();
    if (position < TILE_QUERIES) masses[position] = make_float2(LOWEST, 0.0f);

    int first_page = blockIdx.y * a.pages_a_share;
    for (int page = first_page; page < first_page + a.pages_a_share && page * PAGE_ROWS < visible[TILE_QUERIES - 1]; page++) {
        const float* rows = a.pages[page] + (u64)group * PAGE_ROWS * a.page_width;
        int depths[TILE_QUERIES];
        for (int q = 0; q < TILE_QUERIES; q++) depths[q] = max(0, min(PAGE_ROWS, visible[q] - page * PAGE_ROWS));

        // Four threads share two positions, each with four lanes, as in the products. Each call is compiled apart, so
        // the aligned one has no branch between its loads.
        auto score = [&](bool is_aligned) {
            auto four = [&](const float* x, int k) { return load_lanes(x, k, a.key_width, is_aligned); };
            for (int own = position / 4 * 2, quad = position % 4 * 4; own / 16 * 16 < depths[TILE_QUERIES - 1]; own += PAGE_ROWS / 2) {
                const float* key = rows + own * a.page_width + a.key_start;
                float4 chains[2][TILE_QUERIES] = {};
#pragma unroll 4
                for (int k = quad; k - quad < a.key_width; k += LANES) {
                    float4 early = four(key, k), late = four(key + a.page_width, k);
#pragma unroll
                    for (int q = 0; q < TILE_QUERIES; q++) {
                        float4 query = four(is_aligned ? staged[q] : queries[q], k);
                        fma_lanes(chains[0][q], early, query);
                        fma_lanes(chains[1][q], late, query);
                    }
                }
#pragma unroll
                for (int q = 0; q < TILE_QUERIES; q++) {
                    float product = add_lanes_of_two(chains[0][q], chains[1][q]);
                    if (position % 2 == 0) scores[q][own + position / 2 % 2] = product * a.scale;
                }
            }
        };
        if (is_staged) score(true);
        else score(false);
        __syncthreads();
#pragma unroll
        for (int q = 0; q < TILE_QUERIES; q++) {
            if (position / 32 != q || position % 32 >= LANES || depths[q] == 0) continue;
            float most = LOWEST, sum = 0.0f;
            for (int i = position % LANES; i < depths[q]; i += LANES) most = fmaxf(most, scores[q][i]);
            for (int distance = 8; distance; distance /= 2) most = fmaxf(most, __shfl_xor_sync(0xffffu, most, distance));
            for (int i = position % LANES; i < depths[q]; i += LANES) sum += scores[q][i] = exponential(scores[q][i] - most);
            float2 own = make_float2(most, add_lanes(sum));
            if (position % LANES > 0) continue;
            if (a.pages_a_share == 1) masses[q] = own;
            else factors[q] = merge(masses[q], own);
        }
        __syncthreads();
        for (int column = position; column < a.value_width; column += PAGE_ROWS) {
            const float* values = rows + a.value_start + column;
            float chains[TILE_QUERIES] = {};
            int i = 0;
            for (; i + VALUES_AHEAD <= depths[0]; i += VALUES_AHEAD) {
                float own[VALUES_AHEAD];
#pragma unroll
                for (int k = 0; k < VALUES_AHEAD; k++) own[k] = values[(i + k) * a.page_width];
#pragma unroll
                for (int k = 0; k < VALUES_AHEAD; k++)
#pragma unroll
                    for (int q = 0; q < TILE_QUERIES; q++) chains[q] = fmaf(scores[q][i + k], own[k], chains[q]);
            }
#pragma unroll 8
            for (; i < depths[TILE_QUERIES - 1]; i++) {
                float value = values[i * a.page_width];
#pragma unroll
                for (int q = 0; q < TILE_QUERIES; q++) chains[q] = i < depths[q] ? fmaf(scores[q][i], value, chains[q]) : chains[q];
            }
#pragma unroll
            for (int q = 0; q < TILE_QUERIES; q++)
                if (q < count && depths[q] > 0)
                    sums[q][column] = a.pages_a_share == 1 ? chains[q] : fmaf(factors[q].y, chains[q], factors[q].x * (page ? sums[q][column] : 0.0f));
        }
        __syncthreads();
    }
    __syncthreads();
#pragma unroll
    for (int q = 0; q < TILE_QUERIES; q++)
        if (position == q && q < count) sums[q][a.value_width] = masses[q].x, sums[q][a.value_width + 1] = masses[q].y;
}

KERNEL attention_means(u64 count, float* out, Attention a) {
    u64 i = thread_index(), place = i / a.value_width;
    if (i >= count) return;
    int visible = a.len - (a.is_causal ? a.rows - 1 - (int)(place / a.heads) : 0);
    const float* sums = a.sums + place * (a.value_width + 2);
    float2 mass = make_float2(LOWEST, 0.0f);
    float total = 0.0f;
    if (a.pages_a_share > 1) total = sums[i % a.value_width], mass.y = sums[a.value_width + 1];
    int pages = a.pages_a_share == 1 ? (visible + PAGE_ROWS - 1) / PAGE_ROWS : 0;
#pragma unroll 8
    for (int page = 0; page < pages; page++, sums += (u64)a.rows * a.heads * (a.value_width + 2)) {
        float2 factors = merge(mass, make_float2(sums[a.value_width], sums[a.value_width + 1]));
        total = fmaf(factors.y, sums[i % a.value_width], factors.x * total);
    }
    out[i] = total / mass.y;
}
