// The twin of `math.rs`, which comes before every kernel. Never use `/`, `sqrt`, `exp` or `dot` on floats elsewhere:
// each device rounds them in its own way.

const GRID_SIDE = 32768u;
const PAGE_ROWS = 256u;
// The loads that a thread has under way where a row has only one group, which would otherwise wait for each.
const ROW_AHEAD = 8u;
const LOWEST = -0x1.fffffep127f;
const SIGN = 0x80000000u;
const INFINITE = 0x7f800000u;
const QUIET = 0x7fc00000u;

// Of a kernel with a thread for each value, in groups of 256.
fn flat(id: vec3u) -> u32 {
    return id.y * GRID_SIDE * 256u + id.x;
}

// Of a kernel with a group of 64 threads for each piece.
fn piece_of(group: vec3u) -> u32 {
    return group.y * GRID_SIDE + group.x;
}

fn padded(count: u32) -> u32 {
    return (count + 15u) & ~15u;
}

fn significand(bits: u32) -> u32 {
    return (bits & 0x7fffffu) | 0x800000u;
}

// Correctly rounded. The device's quotient is only an estimate, whose remainder is small enough to be exact in integers.
fn divide(a: f32, b: f32) -> f32 {
    let top = bitcast<u32>(a);
    let bottom = bitcast<u32>(b);
    let top_field = (top >> 23u) & 255u;
    let bottom_field = (bottom >> 23u) & 255u;
    let sign = (top ^ bottom) & SIGN;
    let are_both_extreme = top_field == bottom_field && (top_field == 0u || top_field == 255u);
    if (top & ~SIGN) > INFINITE || (bottom & ~SIGN) > INFINITE || are_both_extreme {
        return bitcast<f32>(top | QUIET);
    }
    if top_field == 255u || bottom_field == 0u {
        return bitcast<f32>(sign | INFINITE);
    }
    if top_field == 0u || bottom_field == 255u {
        return bitcast<f32>(sign);
    }
    let divisor = significand(bottom);
    let doubled = u32(significand(top) < divisor);
    let dividend = significand(top) << doubled;
    let estimate = u32(f32(dividend) / f32(divisor) * 8388608.0) - 8u;
    let remainder = (dividend << 23u) - estimate * divisor;
    let quotient = estimate + remainder / divisor + u32(2u * (remainder % divisor) > divisor);
    // Biased once more, to stay above zero.
    let field = top_field + 383u - bottom_field - doubled + (quotient >> 24u);
    if field <= 256u {
        return bitcast<f32>(sign);
    }
    if field >= 511u {
        return bitcast<f32>(sign | INFINITE);
    }
    return bitcast<f32>(sign | ((field - 256u) << 23u) | (quotient & 0x7fffffu));
}

// Correctly rounded, in the same way.
fn root(a: f32) -> f32 {
    let bits = bitcast<u32>(a);
    let field = (bits >> 23u) & 255u;
    if field == 0u {
        return bitcast<f32>(bits & SIGN);
    }
    if bits > INFINITE {
        return bitcast<f32>(bits | QUIET);
    }
    if field == 255u {
        return a;
    }
    let square = significand(bits) << (1u - (field & 1u));
    var estimate = u32(sqrt(f32(square) * 8388608.0)) - 8u;
    var remainder = (square << 23u) - estimate * estimate;
    for (var step = 0u; step < 16u; step++) {
        if remainder > 2u * estimate {
            remainder -= 2u * estimate + 1u;
            estimate++;
        }
    }
    return bitcast<f32>((((field + 127u) >> 1u) << 23u) + estimate + u32(remainder > estimate) - 0x800000u);
}

// `clamp` may drop a NaN.
fn within(x: f32, low: f32, high: f32) -> f32 {
    return select(select(x, high, x > high), low, x < low);
}

// `2ⁿ · (1 + p)`, with n in two's complement.
struct ExpParts {
    n: u32,
    p: f32,
}

fn exp_parts(x: f32) -> ExpParts {
    let shifted = x * 0x1.715476p0f + 12582912.0f;
    let n = shifted - 12582912.0f;
    let r = (x - n * 0.693359375f) - n * -0x1.bd0106p-13f;
    let last_terms = 1.0f / 120.0f + r * (1.0f / 720.0f + r * (1.0f / 5040.0f));
    let series = 0.5f + r * (1.0f / 6.0f + r * (1.0f / 24.0f + r * last_terms));
    return ExpParts(bitcast<u32>(shifted) - 0x4b400000u, r + r * r * series);
}

fn power_of_two(n: u32) -> f32 {
    return bitcast<f32>((n + 127u) << 23u);
}

fn exponential(x: f32) -> f32 {
    let parts = exp_parts(within(x, -104.0, 89.0));
    let first = (parts.n >> 1u) | (parts.n & SIGN);
    return (1.0 + parts.p) * power_of_two(first) * power_of_two(parts.n - first);
}

fn hyperbolic_tangent(x: f32) -> f32 {
    let parts = exp_parts(within(2.0 * bitcast<f32>(bitcast<u32>(x) & ~SIGN), 0.0, 20.0));
    let grown = power_of_two(parts.n) * parts.p + (power_of_two(parts.n) - 1.0);
    return bitcast<f32>((bitcast<u32>(divide(grown, grown + 2.0)) & ~SIGN) | (bitcast<u32>(x) & SIGN));
}

fn sigmoid(x: f32) -> f32 {
    return divide(1.0, 1.0 + exponential(-x));
}

fn larger(a: f32, b: f32) -> f32 {
    return select(a, b, b > a);
}

fn inverse_rms(squares: f32, count: u32, epsilon: f32) -> f32 {
    return divide(1.0, root(divide(squares, f32(count)) + epsilon));
}

struct Square {
    a: vec4f,
    b: vec4f,
    c: vec4f,
    d: vec4f,
}

// Adds the first of the `factors` times `values` to `a`, the second to `b`, and so on.
fn with_outer_product(chains: Square, factors: vec4f, values: vec4f) -> Square {
    return Square(
        fma(vec4f(factors.x), values, chains.a),
        fma(vec4f(factors.y), values, chains.b),
        fma(vec4f(factors.z), values, chains.c),
        fma(vec4f(factors.w), values, chains.d),
    );
}

fn transposed(square: Square) -> Square {
    return Square(
        vec4f(square.a.x, square.b.x, square.c.x, square.d.x),
        vec4f(square.a.y, square.b.y, square.c.y, square.d.y),
        vec4f(square.a.z, square.b.z, square.c.z, square.d.z),
        vec4f(square.a.w, square.b.w, square.c.w, square.d.w),
    );
}

// Lanes 0 to 3, 4 to 7, 8 to 11 and 12 to 15.
fn add_quads(a: vec4f, b: vec4f, c: vec4f, d: vec4f) -> f32 {
    let sums = (a + c) + (b + d);
    return (sums.x + sums.z) + (sums.y + sums.w);
}

var<workgroup> lanes: array<f32, 64>;

fn lane_quad(first: u32) -> vec4f {
    return vec4f(lanes[first], lanes[first + 1u], lanes[first + 2u], lanes[first + 3u]);
}

// Ends a reduction of the 16 threads from `first`. All 64 must call it.
fn add_lanes(own: f32, thread: u32, first: u32) -> f32 {
    lanes[thread] = own;
    workgroupBarrier();
    let sum = add_quads(lane_quad(first), lane_quad(first + 4u), lane_quad(first + 8u), lane_quad(first + 12u));
    workgroupBarrier();
    return sum;
}

// All 64 threads must call it.
fn largest_lane(own: f32, thread: u32) -> f32 {
    lanes[thread] = own;
    workgroupBarrier();
    var largest = LOWEST;
    for (var lane = 0u; lane < 64u; lane++) {
        largest = larger(largest, lanes[lane]);
    }
    workgroupBarrier();
    return largest;
}
