// Latent attention. All heads share the cache, so the scores and the weighted sums are matrix products. They take a chunk
// of queries and pages at a time, and what is indexed by query has a row of `pitch` for each position or page.

struct Chunk {
    // From the chunk's first page, and from its first query.
    const float* const* pages;
    float* totals;
    float2* masses;
    // By position: the scores, and then their exponentials. By page: the maximum and mass, and then the merge's factors.
    float* scores;
    float2* by_page;
    // [page][query][column]
    float* sums;
    int first_query, queries, pitch, first_position, page_count, len, rows, heads, page_width, value_start, value_width, is_causal;
    float scale, unused;
};

// How many of a page's positions a query sees.
INLINE int depth_of(const Chunk& c, int query, int page) {
    int visible = c.len - (c.is_causal ? c.rows - 1 - (c.first_query + min(query, c.queries - 1)) / c.heads : 0);
    return max(0, min(PAGE_ROWS, visible - c.first_position - page * PAGE_ROWS));
}

KERNEL panel_of_keys(const float* const* pages, int positions, int page_width, int key_start, int key_width, float* panel, int width, int depth) {
    fill_panel(panel, width, depth, key_width, 0.0f, [&](int position, int col) {
        position = min(position, positions - 1);
        const float* key = pages[position / PAGE_ROWS] + position % PAGE_ROWS * page_width + key_start;
        auto at = [&](int k) { return k < key_width ? key[k] : 0.0f; };
        return make_float4(at(col), at(col + 1), at(col + 2), at(col + 3));
    });
}

// A block has 32 queries and a page, and a thread for each of a query's lanes.
KERNEL __launch_bounds__(32 * LANES) page_softmax(Chunk c) {
    __shared__ float lanes[LANES][32];
    int own = threadIdx.x % 32, lane = threadIdx.x / 32, query = blockIdx.x * 32 + own, page = blockIdx.y;
    int depth = query < c.queries ? depth_of(c, query, page) : 0;
    float* scores = c.scores + (u64)(page * PAGE_ROWS + lane) * c.pitch + query;
    float scaled[PAGE_ROWS / LANES], most = LOWEST, sum = 0.0f;
#pragma unroll
    for (int i = 0; i < PAGE_ROWS / LANES; i++) {
        scaled[i] = LANES * i + lane < depth ? scores[(u64)LANES * i * c.pitch] * c.scale : LOWEST;
        most = fmaxf(most, scaled[i]);
    }
    lanes[lane][own] = most;
    __syncthreads();
    for (int other = 0; other < LANES; other++) most = fmaxf(most, lanes[other][own]);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < PAGE_ROWS / LANES; i++) sum += scores[(u64)LANES * i * c.pitch] = LANES * i + lane < depth ? exponential(scaled[i] - most) : 0.0f;
    lanes[lane][own] = sum;
    __syncthreads();
    if (lane == 0) c.by_page[(u64)page * c.pitch + query] = make_float2(most, sum_alone(LANES, [&](int other) { return lanes[other][own]; }));
}

// A block has 128 columns of the values, 64 queries and a page. Its threads are laid out as in `product_of_panels`.
KERNEL __launch_bounds__(128, 4) page_sums(Chunk c) {
    constexpr int STEP = 16;
    __shared__ __align__(16) float values_in[2][STEP][TILE_ROWS], weights_in[2][STEP][TILE_TOKENS];
    __shared__ int depths[TILE_TOKENS];
    int thread = threadIdx.x, page = blockIdx.z, first_column = blockIdx.x * TILE_ROWS, first_query = blockIdx.y * TILE_TOKENS;
    int own_column = (thread / 32 % 2 * 8 + thread % 8) * 4, own_query = (thread / 64 * 4 + thread % 32 / 8) * 4;
    int least = depth_of(c, first_query, page), most = depth_of(c, first_query + TILE_TOKENS - 1, page);
    if (most == 0) return;
    if (thread < TILE_TOKENS) depths[thread] = depth_of(c, first_query + thread, page);
    const float* values = c.pages[page] + c.value_start + min(first_column + thread, c.value_width - 1);
    const float* weights = c.scores + (u64)(page * PAGE_ROWS + thread / 16) * c.pitch + first_query + thread % 16 * 4;

    auto fetch = [&](int first) {
        int slot = first / STEP % 2;
#pragma unroll
        for (int k = 0; k < STEP; k++) copy_word_ahead(&values_in[slot][k][thread], values + (first + k) * c.page_width);
        for (int k = 0; k < STEP; k += 8) copy_ahead(&weights_in[slot][k + thread / 16][thread % 16 * 4], weights + (u64)(first + k) * c.pitch);
        end_copy_group();
    };
    float chains[64] = {};
    // A position that a query doesn't see may hold anything, so a weight of zero would not do.
    auto take = [&](int first, int k, bool is_seen_by_all) {
        __align__(16) float v[8], p[8];
        for (int half = 0; half < 2; half++) {
            *(float4*)&v[4 * half] = *(float4*)&values_in[first / STEP % 2][k][own_column + half * TILE_ROWS / 2];
            *(float4*)&p[4 * half] = *(float4*)&weights_in[first / STEP % 2][k][own_query + half * TILE_TOKENS / 2];
        }
#pragma unroll
        for (int q = 0; q < 8; q++)
            if (is_seen_by_all || first + k < depths[own_query + q / 4 * (TILE_TOKENS / 2) + q % 4])
#pragma unroll
                for (int i = 0; i < 8; i++) chains[8 * q + i] = fmaf(p[q], v[i], chains[8 * q + i]);
    };
    fetch(0);
#pragma unroll 1
    for (int first = 0; first < most; first += STEP) {
        await_copy_groups<0>();
        __syncthreads();
        if (first + STEP < most) fetch(first + STEP);
        if (first + STEP <= least) {
#pragma unroll
            for (int k = 0; k < STEP; k++) take(first, k, true);
        } else {
#pragma unroll 1
            for (int k = 0; k < STEP; k++) take(first, k, false);
        }
    }
#pragma unroll
    for (int q = 0; q < 8; q++) {
        float* sums = c.sums + ((u64)page * c.pitch + first_query + own_query + q / 4 * (TILE_TOKENS / 2) + q % 4) * c.value_width;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int column = first_column + own_column + half * (TILE_ROWS / 2), at = 8 * q + 4 * half;
            if (c.value_width % 4 == 0 && column < c.value_width) *(float4*)&sums[column] = make_float4(chains[at], chains[at + 1], chains[at + 2], chains[at + 3]);
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (c.value_width % 4 != 0 && column + i < c.value_width) sums[column + i] = chains[at + i];
        }
    }
}

// A block for each query. Its first thread merges the pages' masses, and then all merge their columns.
KERNEL merge_pages(Chunk c) {
    constexpr int MOST_PAGES = 256;
    __shared__ float2 factors[MOST_PAGES], mass;
    int query = blockIdx.x, pages = c.page_count;
    while (pages > 0 && depth_of(c, query, pages - 1) == 0) pages--;
    if (pages == 0) return;
    for (int page = threadIdx.x; page < pages; page += blockDim.x) factors[page] = c.by_page[(u64)page * c.pitch + query];
    __syncthreads();
    if (threadIdx.x == 0) {
        float2 merged = c.first_position ? c.masses[query] : make_float2(LOWEST, 0.0f);
        for (int page = 0; page < pages; page++) factors[page] = merge(merged, factors[page]);
        c.masses[query] = mass = merged;
    }
    __syncthreads();
    bool is_last = depth_of(c, query, c.page_count) == 0;
    for (int column = threadIdx.x; column < c.value_width; column += blockDim.x) {
        float* out = c.totals + (u64)query * c.value_width + column;
        float total = c.first_position ? *out : 0.0f;
#pragma unroll 8
        for (int page = 0; page < pages; page++)
            total = fmaf(factors[page].y, c.sums[((u64)page * c.pitch + query) * c.value_width + column], factors[page].x * total);
        *out = is_last ? total / mass.y : total;
    }
}

struct Heads {
    int count, plain, shared, value;
};

// A block has 8 rows of a head, and a thread for each of 128 columns.
KERNEL __launch_bounds__(128) absorb_keys(float* out, MatrixArgs w, Heads heads, const float* queries, int rows) {
    constexpr int ROWS = 8, PIECE = 128;
    __shared__ __align__(16) float queries_in[PIECE][ROWS];
    int first_row = blockIdx.x * ROWS, head = blockIdx.y, column = blockIdx.z * 128 + threadIdx.x, width = w.cols + heads.shared;
    auto query = [&](int r) { return queries + ((u64)min(first_row + r, rows - 1) * heads.count + head) * (heads.plain + heads.shared); };
    float chains[ROWS] = {};
    for (int first = 0; first < heads.plain && blockIdx.z * 128 < w.cols; first += PIECE) {
        int count = min(PIECE, heads.plain - first), row = head * (heads.plain + heads.value) + first, own = min(column, w.cols - 1);
        __syncthreads();
        for (int r = 0; r < ROWS && threadIdx.x < count; r++) queries_in[threadIdx.x][r] = query(r)[first + threadIdx.x];
        __syncthreads();
        auto take = [&](int k, float weight) {
#pragma unroll
            for (int r = 0; r < ROWS; r++) chains[r] = fmaf(queries_in[k][r], weight, chains[r]);
        };
        // Without `weight_at`'s branches, many loads are issued together.
        if (w.format == BF16)
#pragma unroll 32
            for (int k = 0; k < count; k++) take(k, __uint_as_float((u32)__ldg((const u16*)w.values + (u64)(row + k) * w.cols + own) << 16));
        else
            for (int k = 0; k < count; k++) take(k, weight_at(w, row + k, own));
    }
#pragma unroll
    for (int r = 0; r < ROWS; r++)
        if (first_row + r < rows && column < width)
            out[((u64)(first_row + r) * heads.count + head) * width + column] = column < w.cols ? chains[r] : query(r)[heads.plain + column - w.cols];
}
