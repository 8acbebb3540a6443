// The product for many tokens. As on the processor it is 16 ordinary products, one for each lane, and a tree of additions.
//
// Both sides are first widened into panels indexed [turn][column / 16][row]. The lanes take turns in the order in which
// the tree adds them, and each is padded to `depth`, a multiple of DEPTH_STEP, with products of −0, which change no sum.

constexpr int TILE_ROWS = 128, TILE_TOKENS = 64, DEPTH_STEP = 8;

// Some rows and tokens of a product, and their panels. The grid's third index chooses one.
struct Panels {
    ProductArgs job;
    float *weights, *tokens;
    int first_row, first_token, row_width, token_width, depth, unused;
};

struct PanelGroup {
    Panels each[16];
};

// A block of 256 threads turns 32 columns of 64 rows. `load` gives four columns of a row.
template <class Load>
INLINE void fill_panel(float* panel, int width, int depth, int cols, float padding, Load load) {
    __shared__ float square[32][65];
    int first_row = blockIdx.y * 64, first_col = blockIdx.x * 32, end = (cols + LANES - 1) / LANES * LANES;
    if (first_row >= width || first_col >= LANES * depth) return;
    for (int row = threadIdx.x / 8, col = threadIdx.x % 8 * 4; row < 64; row += 32) {
        float4 four = first_col + col < end ? load(first_row + row, first_col + col) : make_float4(padding, padding, padding, padding);
        square[col][row] = four.x, square[col + 1][row] = four.y, square[col + 2][row] = four.z, square[col + 3][row] = four.w;
    }
    __syncthreads();
    for (int col = threadIdx.x / 64, row = threadIdx.x % 64; col < 32; col += 4) {
        int turn = __brev(col % LANES) >> 28;
        panel[((u64)turn * depth + (first_col + col) / LANES) * width + first_row + row] = square[col][row];
    }
}

template <int F>
INLINE float4 widen_stored(const MatrixArgs& w, int row, int col) {
    const u8* step = row_of(w, row) + col / 32 * bytes_of(F, 32);
    u32 scale = F == MXFP4 ? w.scales[(u64)row * (w.cols / 32) + col / 32] : F == PACKED ? w.scales[row] : 0;
    return widen<F>(step, step, scale, col % 32 / 4);
}

KERNEL panel_of_weights(const __grid_constant__ PanelGroup group) {
    const Panels& panels = group.each[blockIdx.z];
    const MatrixArgs& w = panels.job.w;
    fill_panel(panels.weights, panels.row_width, panels.depth, w.cols, -0.0f, [&](int row, int col) {
        row = min(panels.first_row + row, w.rows - 1);
        if (w.cols % 32 == 0 && w.format == BF16) return widen_stored<BF16>(w, row, col);
        if (w.format == PACKED) return widen_stored<PACKED>(w, row, col);
        if (w.format == MXFP4) return widen_stored<MXFP4>(w, row, col);
        auto at = [&](int k) { return k < w.cols ? weight_at(w, row, k) : 0.0f; };
        return make_float4(at(col), at(col + 1), at(col + 2), at(col + 3));
    });
}

KERNEL panel_of_tokens(const __grid_constant__ PanelGroup group) {
    const Panels& panels = group.each[blockIdx.z];
    const ProductArgs& job = panels.job;
    fill_panel(panels.tokens, panels.token_width, panels.depth, job.w.cols, 0.0f, [&](int token, int col) {
        const float* x = input(job, min(panels.first_token + token, job.tokens - 1));
        auto at = [&](int k) { return k < job.w.cols ? x[k] : 0.0f; };
        return make_float4(at(col), at(col + 1), at(col + 2), at(col + 3));
    });
}

// Each of 128 threads has 8 rows by 8 tokens, as four squares that lie half a tile apart.
KERNEL __launch_bounds__(128, 4) product_of_panels(const __grid_constant__ PanelGroup group) {
    const Panels& panels = group.each[blockIdx.z];
    const ProductArgs& job = panels.job;
    const float *weights = panels.weights, *tokens = panels.tokens;
    int row_width = panels.row_width, token_width = panels.token_width, depth = panels.depth;
    if (blockIdx.y * TILE_ROWS >= row_width || blockIdx.x * TILE_TOKENS >= token_width) return;
    if (panels.first_token + blockIdx.x * TILE_TOKENS >= job.tokens) return;
    constexpr int STAGES = 4;
    __shared__ __align__(16) float rows_in[STAGES][DEPTH_STEP][TILE_ROWS], tokens_in[STAGES][DEPTH_STEP][TILE_TOKENS];
    int thread = threadIdx.x, stages = LANES * depth / DEPTH_STEP;
    int own_row = (thread / 32 % 2 * 8 + thread % 8) * 4, own_token = (thread / 64 * 4 + thread % 32 / 8) * 4;
    weights += (u64)(thread / 32) * row_width + blockIdx.y * TILE_ROWS + thread % 32 * 4;
    tokens += (u64)(thread / 16) * token_width + blockIdx.x * TILE_TOKENS + thread % 16 * 4;

    auto fetch = [&](int stage) {
        if (stage < stages) {
            copy_ahead(&rows_in[stage % STAGES][thread / 32][thread % 32 * 4], weights);
            copy_ahead(&rows_in[stage % STAGES][thread / 32 + 4][thread % 32 * 4], weights + 4 * row_width);
            copy_ahead(&tokens_in[stage % STAGES][thread / 16][thread % 16 * 4], tokens);
            weights += DEPTH_STEP * row_width, tokens += DEPTH_STEP * token_width;
        }
        end_copy_group();
    };
    for (int stage = 0; stage < STAGES - 1; stage++) fetch(stage);

    // The sums that wait for their partners in the tree. They are seldom touched, and live in local memory.
    float waiting[4][64], chains[64];
    for (int turn = 0, stage = 0; turn < LANES; turn++) {
#pragma unroll
        for (int i = 0; i < 64; i++) chains[i] = 0.0f;
#pragma unroll 1
        for (int end = stage + depth / DEPTH_STEP; stage < end; stage++) {
            await_copy_groups<STAGES - 2>();
            __syncthreads();
            fetch(stage + STAGES - 1);
#pragma unroll
            for (int k = 0; k < DEPTH_STEP; k++) {
                __align__(16) float w[8], x[8];
                for (int half = 0; half < 2; half++) {
                    *(float4*)&w[4 * half] = *(float4*)&rows_in[stage % STAGES][k][own_row + half * TILE_ROWS / 2];
                    *(float4*)&x[4 * half] = *(float4*)&tokens_in[stage % STAGES][k][own_token + half * TILE_TOKENS / 2];
                }
#pragma unroll
                for (int i = 0; i < 64; i++) chains[i] = fmaf(w[i % 8], x[i / 8], chains[i]);
            }
        }
        int level = 0;
#pragma unroll 1
        for (; turn >> level & 1; level++)
#pragma unroll
            for (int i = 0; i < 64; i++) chains[i] += waiting[level][i];
        if (level < 4)
#pragma unroll
            for (int i = 0; i < 64; i++) waiting[level][i] = chains[i];
    }
#pragma unroll
    for (int t = 0; t < 8; t++) {
        int token = panels.first_token + blockIdx.x * TILE_TOKENS + own_token + t / 4 * (TILE_TOKENS / 2) + t % 4;
        if (token >= job.tokens) continue;
        float* out = output(job, token);
#pragma unroll
        for (int r = 0; r < 8; r++) {
            int row = panels.first_row + blockIdx.y * TILE_ROWS + own_row + r / 4 * (TILE_ROWS / 2) + r % 4;
            if (row < job.w.rows) out[row] = scaled(job.w, row, chains[8 * t + r]);
        }
    }
}
