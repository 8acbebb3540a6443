// One token by MXFP4 weights, as in decoding. Instructions bound this product before memory does, so it spends few on
// anything but the weights: two threads share a row, and each takes whole words of codes for eight of its lanes.

// The columns must be a multiple of 32 · STEPS.
KERNEL __launch_bounds__(128) product_mxfp4(const __grid_constant__ Jobs jobs) {
    constexpr int THREADS = 128, ROWS = THREADS / 2, STEPS = 16, COPIES = ROWS * STEPS / THREADS;
    // The spare step keeps the rows out of each other's banks.
    __shared__ uint4 rows_in[2][ROWS][STEPS + 1];
    __shared__ float4 token_in[2][8 * STEPS];

    const ProductArgs& job = jobs.each[blockIdx.y];
    const MatrixArgs& w = job.w;
    int first_row = blockIdx.x * ROWS;
    if (first_row >= w.rows) return;
    int steps = w.cols / 32, stages = steps / STEPS;
    int own = threadIdx.x / 2, half = threadIdx.x % 2;
    int row = min(first_row + own, w.rows - 1);
    const float* x = input(job, 0);
    const uint4* scales = (const uint4*)(w.scales + (u64)row * steps);
    const uint4* sources[COPIES];
#pragma unroll
    for (int i = 0; i < COPIES; i++) {
        int copied = min(first_row + (i * THREADS + (int)threadIdx.x) / STEPS, w.rows - 1);
        sources[i] = (const uint4*)w.values + (u64)copied * steps + threadIdx.x % STEPS;
    }

    uint4 next_scales;
    auto fetch = [&](int stage) {
#pragma unroll
        for (int i = 0; i < COPIES; i++)
            copy_ahead(&rows_in[stage % 2][i * THREADS / STEPS + threadIdx.x / STEPS][threadIdx.x % STEPS], sources[i] + stage * STEPS);
        copy_ahead(&token_in[stage % 2][threadIdx.x], (const float4*)x + stage * 8 * STEPS + threadIdx.x);
        end_copy_group();
        next_scales = __ldg(scales + stage);
    };
    fetch(0);

    float4 chains[2] = {};
    u32 scale_bits = 0;
#pragma unroll 1
    for (int stage = 0; stage < stages; stage++) {
        await_copy_groups<0>();
        __syncthreads();
        u32 scale_words[4] = {next_scales.x, next_scales.y, next_scales.z, next_scales.w};
        scale_bits |= next_scales.x | next_scales.y | next_scales.z | next_scales.w;
        if (stage + 1 < stages) fetch(stage + 1);
        const u32* codes = (const u32*)rows_in[stage % 2][own] + half;
        const float4* values = token_in[stage % 2] + 2 * half;
#pragma unroll
        for (int line = 0; line < 2 * STEPS; line++) {
            float4 weights[2];
            widen_codes(codes[2 * line], __byte_perm(scale_words[line / 8], 0, 0x4440 + line / 2 % 4), weights);
            fma_lanes(chains[0], weights[0], values[4 * line]);
            fma_lanes(chains[1], weights[1], values[4 * line + 1]);
        }
    }
#pragma unroll
    for (int quad = 0; quad < 2; quad++) {
        float4& c = chains[quad];
        if (scale_bits & LARGE_SCALES) c = lanes_slowly(w, row, x, 2 * half + quad);
        c.x += __shfl_xor_sync(~0u, c.x, 1), c.y += __shfl_xor_sync(~0u, c.y, 1);
        c.z += __shfl_xor_sync(~0u, c.z, 1), c.w += __shfl_xor_sync(~0u, c.w, 1);
    }
    float4 a = chains[0], b = chains[1];
    float sum = ((a.x + b.x) + (a.z + b.z)) + ((a.y + b.y) + (a.w + b.w));
    if (half == 0 && first_row + own < w.rows) output(job, 0)[row] = sum;
}
