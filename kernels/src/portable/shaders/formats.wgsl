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

// The four bytes that byte `at` is among.
fn word_at(at: u32) -> u32 {
    return values[at >> 3u][(at >> 2u) & 1u];
}

// The bytes from `at` to the end of their word.
fn stored(at: u32) -> u32 {
    return word_at(at) >> (8u * (at & 3u));
}

fn row_start(row: u32) -> u32 {
    return args.weights.values_at + row * args.weights.stride;
}

fn scale_start(row: u32) -> u32 {
    return args.weights.scales_at + row * args.weights.scale_stride;
}

fn byte_of(word: u32, at: u32) -> u32 {
    return (word >> (8u * (at & 3u))) & 255u;
}

fn with_row_scale(format: u32, row: u32, sum: f32) -> f32 {
    if format != INT8 {
        return sum;
    }
    return sum * bitcast<f32>(scales[args.weights.scales_at / 4u + row]);
}

// Two even columns' bytes and two odd ones', in the columns' order.
fn interleaved(even: u32, odd: u32) -> vec4u {
    return vec4u(even, odd, even >> 8u, odd >> 8u) & vec4u(255u);
}

// `words` are those of the even and the odd low bytes, of the codes, and of the mark of an escape.
fn unpacked(words: vec4u, row: u32, col: u32) -> vec4f {
    let shift = 4u * (col & 4u);
    var high: vec4u;
    if words.w == 0xffffffffu {
        let step = row_start(row) + col / 32u * 48u;
        let escape = step + stored(step + 40u) - args.weights.skipped + col % 32u / 2u;
        high = interleaved(stored(escape), stored(escape + 16u));
    } else {
        let word = words.z >> shift;
        let codes = vec4u(word, word >> 4u, word >> 8u, word >> 12u);
        let base = byte_of(scales[scale_start(row) / 4u], scale_start(row));
        high = (((codes & vec4u(7u)) + vec4u(base)) & vec4u(127u)) | ((codes & vec4u(8u)) << vec4u(4u));
    }
    let low = interleaved(words.x >> shift, words.y >> shift);
    return bitcast<vec4f>((high << vec4u(24u)) | (low << vec4u(16u)));
}

fn signed_bytes(word: u32) -> vec4f {
    let raised = (vec4u(word, word >> 8u, word >> 16u, word >> 24u) & vec4u(255u)) ^ vec4u(128u);
    return vec4f(raised) - vec4f(128.0);
}

// The words that hold four weights, from a column that is a multiple of 4, of a row that starts on 8 bytes. Nothing is
// computed from them here, so a thread can go on while they are on their way.
fn fetched(format: u32, row: u32, col: u32) -> vec4u {
    let start = row_start(row);
    if format == F32 {
        return vec4u(values[start / 8u + col / 2u], values[start / 8u + col / 2u + 1u]);
    }
    if format == BF16 {
        return vec4u(values[start / 8u + col / 4u], vec2u(0u, 0u));
    }
    if format == MXFP4 {
        return vec4u(word_at(start + col / 2u), scales[(scale_start(row) + col / 32u) / 4u], 0u, 0u);
    }
    if format == INT8 {
        return vec4u(word_at(start + col));
    }
    let step = start + col / 32u * 48u;
    let pair = step + col % 32u / 2u;
    return vec4u(word_at(pair), word_at(pair + 16u), word_at(pair + 32u), word_at(step + 32u));
}

fn widened(format: u32, words: vec4u, row: u32, col: u32) -> vec4f {
    if format == F32 {
        return bitcast<vec4f>(words);
    }
    if format == BF16 {
        return bitcast<vec4f>(vec4u(words.x << 16u, words.x & 0xffff0000u, words.y << 16u, words.y & 0xffff0000u));
    }
    if format == MXFP4 {
        let scale = byte_of(words.y, scale_start(row) + col / 32u);
        let codes = mxfp4_codes(words.x >> (4u * (col & 4u)));
        return codes * vec4f(select(1.0, 0.5, scale == 0u)) * vec4f(mxfp4_factor(scale));
    }
    if format == INT8 {
        return signed_bytes(words.x);
    }
    return unpacked(words, row, col);
}

// One weight of any shape, without its row's scale.
fn weight(row: u32, col: u32) -> f32 {
    let format = args.weights.format;
    let start = row_start(row);
    if format == F32 {
        return bitcast<f32>(stored(start + 4u * col));
    }
    if format == BF16 {
        return bitcast<f32>(stored(start + 2u * col) << 16u);
    }
    if format == INT8 {
        return signed_bytes(stored(start + col)).x;
    }
    let four = widened(format, fetched(format, row, col & ~3u), row, col & ~3u);
    return four[col & 3u];
}
