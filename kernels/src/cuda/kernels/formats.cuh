// Stored weights into registers. matrix.rs and packing.rs define the formats.

enum Format { F32, BF16, MXFP4, INT8, PACKED };

struct MatrixArgs {
    const u8* values;
    const u8* scales;
    int format, rows, cols, unused;
};

__host__ __device__ constexpr int bytes_of(int format, int cols) {
    return format == F32 ? cols * 4 : format == BF16 ? cols * 2 : format == MXFP4 ? cols / 2 : format == INT8 ? cols : cols / 2 * 3;
}

INLINE const u8* row_of(const MatrixArgs& w, int row) { return w.values + (u64)row * bytes_of(w.format, w.cols); }

INLINE float mxfp4_factor(u32 scale) { return __uint_as_float(max(scale << 23, 1u << 22)); }

// What a row's sums are multiplied by.
INLINE float scaled(const MatrixArgs& w, int row, float sum) {
    return w.format == INT8 ? sum * ((const float*)w.scales)[row] : sum;
}

INLINE float weight_at(const MatrixArgs& w, int row, int col) {
    const u8* values = row_of(w, row);
    if (w.format == BF16) return __uint_as_float((u32)((const u16*)values)[col] << 16);
    if (w.format == F32) return ((const float*)values)[col];
    if (w.format == INT8) return (float)(signed char)values[col];
    int pair = col % 32 / 2, odd = col % 2;
    if (w.format == MXFP4) {
        u32 code = values[col / 2] >> 4 * odd;
        float size = 0.5f * (float)(0xc8643210u >> 4 * (code & 7) & 15) * mxfp4_factor(w.scales[(u64)row * (w.cols / 32) + col / 32]);
        return code & 8 ? -size : size;
    }
    const u8* step = values + col / 32 * 48;
    u32 code = step[32 + pair] >> 4 * odd, high = (w.scales[row] + (code & 7)) | (code & 8) << 4;
    if (*(const u32*)(step + 32) == ~0u) high = step[*(const u64*)(step + 40) + 16 * odd + pair];
    return __uint_as_float(high << 24 | (u32)step[16 * odd + pair] << 16);
}

INLINE float4 from_bf16(u32 first, u32 last) {
    return make_float4(__uint_as_float(first << 16), __uint_as_float(first & 0xffff0000u), __uint_as_float(last << 16),
                       __uint_as_float(last & 0xffff0000u));
}

// A byte for each of four codes: its entry of the table, and its sign.
INLINE u32 look_up(u32 codes, u32 first_half, u32 last_half) {
    return __byte_perm(first_half, last_half, codes & 0x7777) | __byte_perm(0x8000, 0, codes >> 3 & 0x1111);
}

INLINE float2 from_f16(u32 pair) {
    float2 values;
    asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}" : "=f"(values.x), "=f"(values.y) : "r"(pair));
    return values;
}

// The four codes in the low half. As an F16, each of their values has only a high byte.
INLINE float4 from_mxfp4(u32 codes, u32 scale) {
    u32 high = look_up(codes, 0x3e3c3800u, 0x46444240u);
    float2 first = from_f16(__byte_perm(high, 0, 0x1404)), last = from_f16(__byte_perm(high, 0, 0x3424));
    float factor = mxfp4_factor(scale);
    return make_float4(first.x * factor, first.y * factor, last.x * factor, last.y * factor);
}

// Columns 4·quad to 4·quad + 3 of a step of 32. `step` may be a copy of the step at `stored`. `scale` is the step's for
// MXFP4, and the row's base for packed weights.
template <int F>
INLINE float4 widen(const u8* step, const u8* stored, u32 scale, int quad) {
    if (F == F32) return ((const float4*)step)[quad];
    if (F == BF16) {
        uint2 pairs = ((const uint2*)step)[quad];
        return from_bf16(pairs.x, pairs.y);
    }
    if (F == INT8) {
        char4 codes = ((const char4*)step)[quad];
        return make_float4((signed char)codes.x, (signed char)codes.y, (signed char)codes.z, (signed char)codes.w);
    }
    const u16* pairs = (const u16*)step + quad;
    if (F == MXFP4) return from_mxfp4(pairs[0], scale);
    u32 bases = scale * 0x01010101u, low = pairs[0] | (u32)pairs[8] << 16;
    u32 high = look_up(pairs[16], bases + 0x03020100u, bases + 0x07060504u);
    if (*(const u32*)(step + 32) == ~0u) {
        const u16* escaped = (const u16*)(stored + *(const u64*)(step + 40)) + quad;
        high = __byte_perm(escaped[0], escaped[8], 0x5140);
    }
    return from_bf16(__byte_perm(low, high, 0x5240), __byte_perm(low, high, 0x7361));
}

// With this bit in a scale, `widen_codes` may be wrong. It takes weights above 6 to need it.
constexpr u32 LARGE_SCALES = 0x80808080u;

// The product of the high BF16s of two pairs. The factor's low one is zero, so the resulting pair is an F32 as it stands.
INLINE float scale_high(u32 pair, u32 factor) {
    // -0 and +0, which keep each half's zero as it must be. The compiler would take a constant apart, and triple the work.
    u32 zeros = 0x80000000u * gridDim.z, product;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(pair), "r"(factor), "r"(zeros));
    return __uint_as_float(product);
}

// Written so, it becomes part of the instruction that uses it.
INLINE u32 low_twice(u32 pair) {
    u32 twice;
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low};}" : "=r"(twice) : "r"(pair));
    return twice;
}

// The four MXFP4 codes in each half of a word.
INLINE void widen_codes(u32 codes, u32 scale, float4 (&halves)[2]) {
    if constexpr (__CUDA_ARCH_LIST__ >= 800) {
        // A code's bits, put at the bottom of a BF16's exponent, are its value times 2^-126. An exact product scales it.
        u32 factor = (scale << 23) + 0x3f000000u;
        float low[4], high[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            u32 tiny = (codes >> i / 2 * 8 & 0x000f000fu << i % 2 * 4) * (0x1040u >> i % 2 * 4) & 0x81c081c0u;
            low[i] = scale_high(low_twice(tiny), factor), high[i] = scale_high(tiny, factor);
        }
        halves[0] = make_float4(low[0], low[1], low[2], low[3]), halves[1] = make_float4(high[0], high[1], high[2], high[3]);
    } else {
        halves[0] = from_mxfp4(codes, scale), halves[1] = from_mxfp4(codes >> 16, scale);
    }
}

// `widen` for both halves of a step: columns from 4·quad, and from 16 + 4·quad.
template <int F>
INLINE void widen_step(const u8* step, const u8* stored, u32 scale, int quad, float4 (&halves)[2]) {
    const u16* own = (const u16*)step + quad;
    if (F == MXFP4) {
        widen_codes(__byte_perm(own[0], own[4], 0x5410), scale, halves);
    } else if (F == PACKED) {
        u32 bases = scale * 0x01010101u, high[2];
        for (int half = 0; half < 2; half++) high[half] = look_up(own[16 + 4 * half], bases + 0x03020100u, bases + 0x07060504u);
        if (__builtin_expect(*(const u32*)(step + 32) == ~0u, 0)) {
            const u16* escaped = (const u16*)(stored + *(const u64*)(step + 40)) + quad;
            for (int half = 0; half < 2; half++) high[half] = __byte_perm(escaped[4 * half], escaped[8 + 4 * half], 0x5140);
        }
        for (int half = 0; half < 2; half++) {
            u32 low = __byte_perm(own[4 * half], own[8 + 4 * half], 0x5410);
            halves[half] = from_bf16(__byte_perm(low, high[half], 0x5240), __byte_perm(low, high[half], 0x7361));
        }
    } else {
        halves[0] = widen<F>(step, stored, scale, quad), halves[1] = widen<F>(step, stored, scale, quad + 4);
    }
}
