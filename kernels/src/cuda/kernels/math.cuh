// The elementary functions and the row order, operation for operation as in math.rs. Nothing fuses but `fmaf`.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define KERNEL extern "C" __global__ void
#define INLINE __device__ __forceinline__

constexpr int LANES = 16;
constexpr int PAGE_ROWS = 256;
constexpr float LOWEST = -3.40282347e38f;

INLINE u64 thread_index() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }

// Unlike fminf and fmaxf, it lets a NaN through.
INLINE float clamp(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

INLINE float exp_parts(float x, int& n) {
    const float rounder = 12582912.0f, ln2_high = 355.0f / 512.0f, ln2_low = (float)(0.6931471805599453 - 355.0 / 512.0);
    float shifted = x * 1.44269504088896340736f + rounder, whole = shifted - rounder;
    float r = (x - whole * ln2_high) - whole * ln2_low;
    float series = 1.0f / 120.0f + r * (1.0f / 720.0f + r * (1.0f / 5040.0f));
    series = 1.0f / 2.0f + r * (1.0f / 6.0f + r * (1.0f / 24.0f + r * series));
    n = (int)(__float_as_uint(shifted) - __float_as_uint(rounder));
    return r + r * r * series;
}

INLINE float power_of_two(int n) { return __uint_as_float(((u32)n + 127u) << 23); }

INLINE float exponential(float x) {
    int n;
    float p = exp_parts(clamp(x, -104.0f, 89.0f), n);
    return (1.0f + p) * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
}

INLINE float tangent(float x) {
    int n;
    float p = exp_parts(clamp(2.0f * fabsf(x), 0.0f, 20.0f), n);
    float grown = power_of_two(n) * p + (power_of_two(n) - 1.0f);
    return copysignf(grown / (grown + 2.0f), x);
}

INLINE float sigmoid(float x) { return 1.0f / (1.0f + exponential(-x)); }

INLINE float silu(float x) { return x * sigmoid(x); }

INLINE float gelu_tanh(float z) { return 0.5f * z * (1.0f + tangent(0.7978846f * (z + 0.044715f * z * z * z))); }

INLINE float gelu_exact(float z) {
    float t = 1.0f / (1.0f + 0.2316419f * fabsf(z));
    float series = t * (0.31938154f + t * (-0.35656378f + t * (1.7814779f + t * (-1.8212559f + t * 1.3302745f))));
    float tail = 0.3989423f * exponential(-0.5f * z * z) * series;
    return z * (z < 0.0f ? tail : 1.0f - tail);
}

// The 16 threads of half a warp each bring a lane, and each get the sum.
INLINE float add_lanes(float lane) {
    for (int distance = 8; distance; distance /= 2) lane += __shfl_xor_sync(0xffffu << (threadIdx.x & 16), lane, distance);
    return lane;
}

// Four threads may share a sum instead, each with four lanes. This is one step of their chains. products.cu spells
// these out, as it was tuned so.
INLINE void fma_lanes(float4& c, float4 a, float4 b) {
    c.x = fmaf(a.x, b.x, c.x), c.y = fmaf(a.y, b.y, c.y), c.z = fmaf(a.z, b.z, c.z), c.w = fmaf(a.w, b.w, c.w);
}

// Ends two such sums. The first two of the four get the first, and the others the second. The whole warp must call it.
INLINE float add_lanes_of_two(float4 first, float4 second) {
    auto add = [](float first, float second) {
        float half = (threadIdx.x & 2 ? second : first) + __shfl_xor_sync(~0u, threadIdx.x & 2 ? first : second, 2);
        return half + __shfl_xor_sync(~0u, half, 1);
    };
    float x = add(first.x, second.x), y = add(first.y, second.y), z = add(first.z, second.z), w = add(first.w, second.w);
    return (x + z) + (y + w);
}

// Four of a row's values from `k` on, with zeros past its `width`.
INLINE float4 load_lanes(const float* row, int k, int width, bool is_aligned) {
    auto at = [&](int k) { return k < width ? row[k] : 0.0f; };
    return is_aligned ? *(const float4*)(row + k) : make_float4(at(k), at(k + 1), at(k + 2), at(k + 3));
}

// By half a warp. A chain can't go faster than its loads, so many are issued before the first is used.
template <int AHEAD, class A, class B>
INLINE float dot(int len, A a, B b) {
    float chain = 0.0f;
    int k = threadIdx.x % LANES, end = (len + LANES - 1) / LANES * LANES;
    for (; k + (AHEAD - 1) * LANES < len; k += AHEAD * LANES) {
        float as[AHEAD], bs[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; i++) as[i] = a(k + i * LANES), bs[i] = b(k + i * LANES);
#pragma unroll
        for (int i = 0; i < AHEAD; i++) chain = fmaf(as[i], bs[i], chain);
    }
#pragma unroll 8
    for (; k < end; k += LANES) chain = fmaf(k < len ? a(k) : 0.0f, k < len ? b(k) : 0.0f, chain);
    return add_lanes(chain);
}

INLINE float square_sum(const float* x, int len) {
    auto at = [&](int k) { return x[k]; };
    return dot<8>(len, at, at);
}

// For a long row a whole block does the loading. Its first thread gets x·x, and its seventeenth x·other if there are TWO.
template <bool TWO, class Other>
INLINE float block_dots(const float* x, int len, Other other) {
    constexpr int PIECE = TWO ? 3584 : 7168;
    __shared__ float pieces[1 + TWO][PIECE + LANES];
    float chain = 0.0f;
    for (int first = 0; first < len; first += PIECE) {
        int count = min(PIECE, (len - first + LANES - 1) / LANES * LANES);
        __syncthreads();
#pragma unroll 7
        for (int k = threadIdx.x; k < count; k += blockDim.x) {
            int at = min(first + k, len - 1);
            float own = x[at], partner = other(at);
            pieces[0][k] = first + k < len ? own : 0.0f;
            if (TWO) pieces[TWO][k] = first + k < len ? partner : 0.0f;
        }
        __syncthreads();
        if (threadIdx.x < 32)
#pragma unroll 16
            for (int k = threadIdx.x % LANES; k < count; k += LANES) chain = fmaf(pieces[TWO && threadIdx.x >= LANES][k], pieces[0][k], chain);
    }
    return add_lanes(chain);
}

INLINE float inverse_rms(float square_sum, int len, float epsilon) { return 1.0f / sqrtf(square_sum / (float)len + epsilon); }

// By one thread, for a few values that are not negative.
template <class Value>
INLINE float sum_alone(int len, Value value) {
    float lanes[LANES] = {};
    for (int k = 0; k < len; k += LANES)
#pragma unroll
        for (int lane = 0; lane < LANES; lane++)
            if (k + lane < len) lanes[lane] += value(k + lane);
    for (int distance = 8; distance; distance /= 2)
        for (int lane = 0; lane < distance; lane++) lanes[lane] += lanes[lane + distance];
    return lanes[0];
}

// The softmax of a few scores.
struct Softmax {
    float most, sum;

    INLINE Softmax(const float* scores, int len) : most(LOWEST) {
        for (int i = 0; i < len; i++) most = fmaxf(most, scores[i]);
        sum = sum_alone(len, [&](int i) { return exponential(scores[i] - most); });
    }

    INLINE float of(float score) const { return exponential(score - most) / sum; }
};

// Copies 16 aligned bytes into shared memory, in the background where the card can.
INLINE void copy_ahead(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"((u32)__cvta_generic_to_shared(shared)), "l"(global));
#else
    *(uint4*)shared = *(const uint4*)global;
#endif
}

INLINE void copy_word_ahead(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"((u32)__cvta_generic_to_shared(shared)), "l"(global));
#else
    *(u32*)shared = *(const u32*)global;
#endif
}

INLINE void end_copy_group() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;");
#endif
}

template <int LEFT>
INLINE void await_copy_groups() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(LEFT) : "memory");
#endif
}
