// Widening weights. The kernel's arguments start with `weights`, and its own bindings with number 2.

const F32 = 0u;
const BF16 = 1u;
const MXFP4 = 2u;
const INT8 = 3u;
const PACKED = 4u;

// Places and strides are in bytes.
struct Weights {
    format: u32,
    rows: u32,
    cols: u32,
    values_at: u32,
    stride: u32,
    scales_at: u32,
    scale_stride: u32,
    // Packed rows that were left out between these and the escapes.
    skipped: u32,
}

// Experts are aligned to no more than 8 bytes.
@group(0) @binding(0) var<storage, read> values: array<vec2u>;
@group(0) @binding(1) var<storage, read> scales: array<u32>;

// The bytes from `at` to the end of their word.
fn stored(at: u32) -> u32 {
    let words = values[at >> 3u];
    return select(words.x, words.y, (at & 4u) != 0u) >> (8u * (at & 3u));
}

fn scale_byte(row: u32, index: u32) -> u32 {
    let at = args.weights.scales_at + row * args.weights.scale_stride + index;
    return (scales[at >> 2u] >> (8u * (at & 3u))) & 255u;
}

fn with_row_scale(format: u32, row: u32, sum: f32) -> f32 {
    if format != INT8 {
        return sum;
    }
    return sum * bitcast<f32>(scales[args.weights.scales_at / 4u + row]);
}

// Four codes, from the lowest bits up.
fn mxfp4(word: u32, scale: u32) -> vec4f {
    let codes = vec4u(word, word >> 4u, word >> 8u, word >> 12u);
    let small = (codes & vec4u(1u)) * vec4u(0x3f000000u);
    let large = ((codes & vec4u(7u)) << vec4u(22u)) + vec4u(0x3f000000u);
    let magnitudes = select(large, small, (codes & vec4u(6u)) == vec4u(0u));
    let weights = bitcast<vec4f>(magnitudes | ((codes & vec4u(8u)) << vec4u(28u)));
    // Scale 0 is itself subnormal, but its larger weights are not. Scale 255 is NaN.
    let factor = bitcast<f32>((max(scale, 1u) << 23u) | u32(scale == 255u));
    return weights * vec4f(select(1.0, 0.5, scale == 0u)) * vec4f(factor);
}

// Two even columns' bytes and two odd ones', in the columns' order.
fn interleaved(even: u32, odd: u32) -> vec4u {
    return vec4u(even, odd, even >> 8u, odd >> 8u) & vec4u(255u);
}

fn unpacked(row: u32, start: u32, col: u32) -> vec4f {
    let step = start + col / 32u * 48u;
    let pair = col % 32u / 2u;
    var high: vec4u;
    if stored(step + 32u) == 0xffffffffu {
        let escape = step + stored(step + 40u) - args.weights.skipped + pair;
        high = interleaved(stored(escape), stored(escape + 16u));
    } else {
        let word = stored(step + 32u + pair);
        let codes = vec4u(word, word >> 4u, word >> 8u, word >> 12u);
        let exponents = ((codes & vec4u(7u)) + vec4u(scale_byte(row, 0u))) & vec4u(127u);
        high = exponents | ((codes & vec4u(8u)) << vec4u(4u));
    }
    let low = interleaved(stored(step + pair), stored(step + 16u + pair));
    return bitcast<vec4f>((high << vec4u(24u)) | (low << vec4u(16u)));
}

fn signed_bytes(word: u32) -> vec4f {
    let raised = (vec4u(word, word >> 8u, word >> 16u, word >> 24u) & vec4u(255u)) ^ vec4u(128u);
    return vec4f(raised) - vec4f(128.0);
}

// Four weights from a column that is a multiple of 4, of a row that starts on 8 bytes.
fn quad(format: u32, row: u32, col: u32) -> vec4f {
    let start = args.weights.values_at + row * args.weights.stride;
    if format == F32 {
        let first = values[start / 8u + col / 2u];
        let second = values[start / 8u + col / 2u + 1u];
        return bitcast<vec4f>(vec4u(first.x, first.y, second.x, second.y));
    }
    if format == BF16 {
        let words = values[start / 8u + col / 4u];
        return bitcast<vec4f>(vec4u(words.x << 16u, words.x & 0xffff0000u, words.y << 16u, words.y & 0xffff0000u));
    }
    if format == MXFP4 {
        return mxfp4(stored(start + col / 2u), scale_byte(row, col / 32u));
    }
    if format == INT8 {
        return signed_bytes(stored(start + col));
    }
    return unpacked(row, start, col);
}

// One weight of any shape, without its row's scale.
fn weight(row: u32, col: u32) -> f32 {
    let format = args.weights.format;
    let start = args.weights.values_at + row * args.weights.stride;
    if format == F32 {
        return bitcast<f32>(stored(start + 4u * col));
    }
    if format == BF16 {
        return bitcast<f32>(stored(start + 2u * col) << 16u);
    }
    if format == INT8 {
        return signed_bytes(stored(start + col)).x;
    }
    let four = quad(format, row, col & ~3u);
    return four[col & 3u];
}
