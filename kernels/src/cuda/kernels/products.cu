// Products for a few tokens, which are bound by memory, and for any shape.

// Weights, the tokens that they multiply, and where the results go. Token t is row t of `x` and of `out`, unless
// `gather` or `scatter` says that it is given by its choice.
struct ProductArgs {
    MatrixArgs w;
    const float* x;
    float* out;
    const u32* choices;
    int tokens, gather, scatter, out_width;
};

struct Jobs {
    ProductArgs each[48];
};

INLINE const float* input(const ProductArgs& job, int token) {
    return job.x + (u64)(job.gather ? job.choices[token] / job.gather : token) * job.w.cols;
}

INLINE float* output(const ProductArgs& job, int token) {
    return job.out + (u64)(job.scatter ? job.choices[token] : token) * job.out_width;
}

// Half a warp for each result.
KERNEL product_any(const __grid_constant__ Jobs jobs) {
    const ProductArgs& job = jobs.each[blockIdx.y];
    u64 result = thread_index() / LANES;
    int row = result % job.w.rows, token = result / job.w.rows;
    if (token >= job.tokens) return;
    const float* x = input(job, token);
    float sum = dot<4>(job.w.cols, [&](int k) { return weight_at(job.w, row, k); }, [&](int k) { return x[k]; });
    if (threadIdx.x % LANES == 0) output(job, token)[row] = scaled(job.w, row, sum);
}

__device__ __noinline__ float4 lanes_slowly(MatrixArgs w, int row, const float* x, int quad) {
    float c[4] = {};
    for (int k = 4 * quad; k < w.cols; k += LANES)
        for (int i = 0; i < 4; i++) c[i] = fmaf(weight_at(w, row, k + i), x[k + i], c[i]);
    return make_float4(c[0], c[1], c[2], c[3]);
}

// A block's threads share out the cells of a table.
template <int THREADS, int ROWS, int COLS, class Work>
INLINE void share(Work work) {
#pragma unroll
    for (int first = 0; first < ROWS * COLS; first += THREADS) {
        int cell = first + threadIdx.x;
        if (ROWS * COLS % THREADS != 0 && cell >= ROWS * COLS) break;
        if (THREADS % COLS == 0) work(first / COLS + threadIdx.x / COLS, threadIdx.x % COLS);
        else work(cell / COLS, cell % COLS);
    }
}

// Four threads share R rows, and each holds four of their lanes. The order leaves no more parallelism than that, so the
// rows and the tokens are copied far ahead, STEPS steps of 32 columns at a time, which keeps the memory busy.
template <int F, int T, int R, int STEPS, int STAGES>
INLINE void product_few(const ProductArgs& job, int token_blocks) {
    constexpr int THREADS = 64, ROWS = 16 * R, STEP_BYTES = bytes_of(F, 32), STAGE_BYTES = STEPS * STEP_BYTES;
    // Keeps the rows out of each other's banks.
    constexpr int PITCH = F == F32 ? STAGE_BYTES + 64 : F == BF16 ? STAGE_BYTES + 32 : STAGE_BYTES | 16;
    __shared__ __align__(16) u8 rows_in[STAGES][ROWS][PITCH], scales_in[STAGES][F == MXFP4 ? ROWS : 1][STEPS];
    __shared__ float4 tokens_in[STAGES][T][8 * STEPS];
    __shared__ const float* x[T];

    const MatrixArgs& w = job.w;
    int first_row = blockIdx.x / token_blocks * ROWS, first_token = blockIdx.x % token_blocks * T;
    if (first_row >= w.rows || first_token >= job.tokens) return;
    int own = threadIdx.x / 32 * 8 * R + threadIdx.x % 32 / 4, quad = threadIdx.x % 4, last = w.rows - 1 - first_row;
    int steps = w.cols / 32, row_bytes = steps * STEP_BYTES;
    const u8 *values = w.values + (u64)first_row * row_bytes, *scales = w.scales + (u64)first_row * steps;
    if (threadIdx.x < T) x[threadIdx.x] = input(job, min(first_token + (int)threadIdx.x, job.tokens - 1));
    __syncthreads();

    auto fetch = [&](int stage) {
        int slot = stage % STAGES, first = stage * STEPS, left = steps - first;
        share<THREADS, ROWS, STAGE_BYTES / 16>([&](int r, int i) {
            if (16 * i < left * STEP_BYTES) copy_ahead(&rows_in[slot][r][16 * i], values + (u32)(min(r, last) * row_bytes + first * STEP_BYTES + 16 * i));
        });
        share<THREADS, T, 8 * STEPS>([&](int t, int i) {
            if (i < 8 * left) copy_ahead(&tokens_in[slot][t][i], x[t] + (u32)(32 * first + 4 * i));
        });
        if (F == MXFP4 && steps % 4 == 0)
            share<THREADS, ROWS, (STEPS + 3) / 4>([&](int r, int i) {
                if (4 * i < left) copy_word_ahead(&scales_in[slot][r][4 * i], scales + (u32)(min(r, last) * steps + first + 4 * i));
            });
        else if (F == MXFP4)
            for (int i = threadIdx.x; i < ROWS * STEPS; i += THREADS)
                if (i % STEPS < left) scales_in[slot][i / STEPS][i % STEPS] = scales[min(i / STEPS, last) * steps + first + i % STEPS];
        end_copy_group();
    };
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; stage++) fetch(stage);

    float4 chains[R][T] = {};
    u32 bases[R], scale_bits = 0;
    for (int r = 0; r < R; r++) bases[r] = F == PACKED ? w.scales[first_row + min(own + 8 * r, last)] : 0;

    for (int stage = 0; stage * STEPS < steps; stage++) {
        await_copy_groups<STAGES - 2>();
        __syncthreads();
        fetch(stage + STAGES - 1);
        auto multiply = [&](int index, bool is_whole_stage) {
            int slot = stage % STAGES;
            float4 weights[R][2];
#pragma unroll
            for (int r = 0; r < R; r++) {
                const u8* stored = values + (min(own + 8 * r, last) * row_bytes + (stage * STEPS + index) * STEP_BYTES);
                u32 scale = F == MXFP4 ? scales_in[slot][own + 8 * r][index] : bases[r];
                if (F == MXFP4 && !is_whole_stage) scale_bits |= scale;
                else if (F == MXFP4 && index % 4 == 0) scale_bits |= *(const u32*)&scales_in[slot][own + 8 * r][index];
                widen_step<F>(&rows_in[slot][own + 8 * r][index * STEP_BYTES], stored, scale, quad, weights[r]);
            }
#pragma unroll
            for (int i = 0; i < 2 * T; i++) {
                float4 v = tokens_in[slot][i % T][8 * index + 4 * (i / T) + quad];
#pragma unroll
                for (int r = 0; r < R; r++) {
                    float4 u = weights[r][i / T], &c = chains[r][i % T];
                    c.x = fmaf(u.x, v.x, c.x), c.y = fmaf(u.y, v.y, c.y), c.z = fmaf(u.z, v.z, c.z), c.w = fmaf(u.w, v.w, c.w);
                }
            }
        };
        if ((stage + 1) * STEPS <= steps) {
#pragma unroll(R * T <= 2 ? 16 : 4)
            for (int index = 0; index < STEPS; index++) multiply(index, true);
        } else {
#pragma unroll 1
            for (int index = 0; stage * STEPS + index < steps; index++) multiply(index, false);
        }
    }
#pragma unroll
    for (int i = 0; i < R * T; i++) {
        int row = first_row + own + 8 * (i / T), token = first_token + i % T;
        float4 c = chains[i / T][i % T];
        if (F == MXFP4 && scale_bits & LARGE_SCALES) c = lanes_slowly(w, min(row, w.rows - 1), x[i % T], quad);
        for (int distance = 2; distance; distance /= 2) {
            c.x += __shfl_xor_sync(~0u, c.x, distance), c.y += __shfl_xor_sync(~0u, c.y, distance);
            c.z += __shfl_xor_sync(~0u, c.z, distance), c.w += __shfl_xor_sync(~0u, c.w, distance);
        }
        if (quad == 0 && row < w.rows && token < job.tokens) output(job, token)[row] = scaled(w, row, (c.x + c.z) + (c.y + c.w));
    }
}

#define FEW(F, T, R, STEPS, STAGES) \
    KERNEL __launch_bounds__(64) product_##F##_##T##x##R(const __grid_constant__ Jobs jobs, int token_blocks) { \
        product_few<F, T, R, STEPS, STAGES>(jobs.each[blockIdx.y], token_blocks); \
    }

// The shapes that were fastest on an H200.
FEW(F32, 1, 1, 2, 4)    FEW(F32, 2, 1, 2, 4)    FEW(F32, 4, 2, 2, 3)    FEW(F32, 8, 2, 2, 3)
FEW(BF16, 1, 1, 4, 4)   FEW(BF16, 2, 1, 4, 4)   FEW(BF16, 4, 2, 4, 3)   FEW(BF16, 8, 2, 4, 3)
FEW(MXFP4, 1, 2, 16, 3) FEW(MXFP4, 2, 2, 8, 3)  FEW(MXFP4, 4, 2, 8, 3)  FEW(MXFP4, 8, 2, 4, 4)
FEW(INT8, 1, 1, 8, 4)   FEW(INT8, 2, 1, 8, 3)   FEW(INT8, 4, 2, 4, 3)   FEW(INT8, 8, 2, 4, 3)
FEW(PACKED, 1, 1, 8, 3) FEW(PACKED, 2, 1, 4, 4) FEW(PACKED, 4, 1, 4, 4) FEW(PACKED, 8, 2, 4, 4)
