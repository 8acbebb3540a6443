// Operations that treat each row alone and multiply no matrix. Unless said otherwise a thread has one value.

template <int N>
struct Words {
    u32 each[N];
};

#define PUT(N) \
    KERNEL put_##N(u64 count, u32* to, const __grid_constant__ Words<N> words) { \
        if (thread_index() < count) to[thread_index()] = words.each[thread_index()]; \
    }

PUT(64)
PUT(960)

KERNEL copy_block(u64 count, float* to, int to_stride, const float* from, int from_stride, int width) {
    u64 i = thread_index();
    if (i < count) to[i / width * to_stride + i % width] = from[i / width * from_stride + i % width];
}

KERNEL write_page(u64 count, float* page, int at, const float* x, int groups, int width) {
    u64 i = thread_index();
    if (i < count) page[(i / width % groups * PAGE_ROWS + at + i / width / groups) * width + i % width] = x[i];
}

KERNEL embed(u64 count, float* out, MatrixArgs table, const u32* ids) {
    u64 i = thread_index();
    if (i >= count) return;
    int row = ids[i / table.cols];
    out[i] = scaled(table, row, weight_at(table, row, i % table.cols));
}

KERNEL scale(u64 count, float* x, float factor) {
    if (thread_index() < count) x[thread_index()] *= factor;
}

KERNEL add(u64 count, float* total, const float* x, float factor) {
    u64 i = thread_index();
    if (i < count) total[i] = fmaf(factor, x[i], total[i]);
}

KERNEL gate(u64 count, float* x, const float* gates) {
    u64 i = thread_index();
    if (i < count) x[i] *= sigmoid(gates[i]);
}

KERNEL gelu(u64 count, float* x, int is_exact) {
    u64 i = thread_index();
    if (i < count) x[i] = is_exact ? gelu_exact(x[i]) : gelu_tanh(x[i]);
}

KERNEL activate(u64 count, float* gates, const float* ups, int is_situ, float gate_cap, float up_cap) {
    u64 i = thread_index();
    if (i >= count) return;
    float g = gates[i], u = ups[i];
    gates[i] = is_situ ? gate_cap * tangent(g / gate_cap) * sigmoid(g) * (up_cap * tangent(u / up_cap)) : silu(g) * u;
}

// A thread for each pair.
KERNEL rotate(u64 count, float* x, int heads, int head_width, const float* table, int pairs, int step, int partner) {
    u64 i = thread_index(), head = i / pairs;
    if (i >= count) return;
    const float* angle = table + (head / heads * pairs + i % pairs) * 2;
    float* first = x + (head + 1) * head_width - 2 * pairs + i % pairs * step;
    float a = first[0], b = first[partner];
    first[0] = a * angle[0] - b * angle[1];
    first[partner] = b * angle[0] + a * angle[1];
}

KERNEL combine(u64 count, float* out, const float* results, const float* weights, int per_row, int width) {
    u64 i = thread_index(), first = i / width * per_row;
    if (i >= count) return;
    float total = 0.0f;
    for (u64 choice = first; choice < first + per_row; choice++) total = fmaf(weights[choice], results[choice * width + i % width], total);
    out[i] = total;
}

KERNEL gather(u64 count, float* out, const float* x, const u32* rows, int width) {
    u64 i = thread_index();
    if (i < count) out[i] = x[(u64)rows[i / width] * width + i % width];
}

struct Term {
    u32 row, source;
    float factor;
};

// The terms are sorted by their rows. A thread for each column of a term; a row's first term takes the others too.
KERNEL scatter_add(u64 count, float* total, const float* x, const Term* terms, int width) {
    u32 term = thread_index() / width, column = thread_index() % width, end = count / width;
    if (term >= end || (term > 0 && terms[term - 1].row == terms[term].row)) return;
    u32 row = terms[term].row;
    float sum = total[(u64)row * width + column];
    for (; term < end && terms[term].row == row; term++) sum = fmaf(terms[term].factor, x[(u64)terms[term].source * width + column], sum);
    total[(u64)row * width + column] = sum;
}

// A block for each piece.
KERNEL rms_norm(float* __restrict__ out, const float* __restrict__ x, const float* __restrict__ weight, int len, float epsilon) {
    __shared__ float factor;
    x += (u64)blockIdx.x * len, out += (u64)blockIdx.x * len;
    float squares = block_dots<false>(x, len, [](int) { return 0.0f; });
    if (threadIdx.x == 0) factor = inverse_rms(squares, len, epsilon);
    __syncthreads();
#pragma unroll 7
    for (int i = threadIdx.x; i < len; i += blockDim.x) out[i] = x[i] * factor * weight[i];
}

// A block for each source of each row.
KERNEL mix_scores(float* scores, const float* const* sources, int count, const float* norm, const float* projection, int width, float epsilon) {
    const float* x = sources[blockIdx.x % count] + (u64)(blockIdx.x / count) * width;
    float squares = block_dots<true>(x, width, [&](int k) { return norm[k] * projection[k]; }), probed = __shfl_down_sync(~0u, squares, LANES);
    if (threadIdx.x == 0) scores[blockIdx.x] = probed * inverse_rms(squares, width, epsilon);
}

KERNEL mix(u64 values, float* out, const float* const* sources, int count, const float* scores, int width) {
    u64 i = thread_index();
    if (i >= values) return;
    scores += i / width * count;
    Softmax shares(scores, count);
    float total = 0.0f;
#pragma unroll 4
    for (int source = 0; source < count; source++) total = fmaf(shares.of(scores[source]), sources[source][i], total);
    out[i] = total;
}

// In the order of f32::total_cmp. A NaN ranks first.
INLINE int rank_of(float score) {
    int bits = __float_as_int(score != score ? __uint_as_float(0x7f800000u) : score);
    return bits ^ (int)((u32)(bits >> 31) >> 1);
}

// A block for each row. With a bias the scores are sigmoids; else they are the logits, and the weights their softmax. Gives
// each row its experts, rising, and then their weights. `ranks` is room for each expert of each row.
KERNEL route(u32* routes, const float* logits, int count, const float* bias, float total_weight, int per_row, int* ranks) {
    logits += (u64)blockIdx.x * count, ranks += (u64)blockIdx.x * count, routes += (u64)blockIdx.x * 2 * per_row;
    float* weights = (float*)routes + per_row;
    auto score = [&](int expert) { return bias ? sigmoid(logits[expert]) : logits[expert]; };
    int is_spoilt = 0;
    for (int expert = threadIdx.x; expert < count; expert += blockDim.x) {
        ranks[expert] = rank_of(score(expert) + (bias ? bias[expert] : 0.0f));
        is_spoilt |= ranks[expert] == 0x7f800000;
    }
    is_spoilt = __syncthreads_or(is_spoilt);
    // The weights' room holds the chosen, the best first, until they are sorted.
    u32* chosen = (u32*)weights;
    for (int expert = threadIdx.x; expert < count; expert += blockDim.x) {
        int own = ranks[expert], better = 0;
        for (int first = 0; first < count && better < per_row; first += 64)
            for (int other = first; other < min(count, first + 64); other++) better += ranks[other] > own || (ranks[other] == own && other < expert);
        if (better < per_row) chosen[better] = expert;
    }
    __syncthreads();
    for (int i = threadIdx.x; i < per_row; i += blockDim.x) {
        int lower = 0;
        for (int other = 0; other < per_row; other++) lower += chosen[other] < chosen[i];
        routes[lower] = chosen[i];
    }
    __syncthreads();
    for (int i = threadIdx.x; i < per_row; i += blockDim.x) weights[i] = is_spoilt ? __uint_as_float(0x7fc00000u) : score(routes[i]);
    __syncthreads();
    if (threadIdx.x > 0) return;
    if (bias) {
        float total = sum_alone(per_row, [&](int i) { return weights[i]; }) + 1e-20f;
        for (int i = 0; i < per_row; i++) weights[i] = weights[i] / total * total_weight;
    } else {
        Softmax shares(weights, per_row);
        for (int i = 0; i < per_row; i++) weights[i] = shares.of(weights[i]);
    }
}
