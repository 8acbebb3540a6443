// 32 rows by 32 tokens, 64 columns at a time. A thread has one lane of 8 rows by 8 tokens, and loads four columns of four
// rows or tokens.

@group(0) @binding(3) var<storage, read> x: array<vec4f>;

// The groups that run together share their weights and tokens in the cache. As in `products.rs`.
const BAND = 8u;

// [64, 16]: each column's values, for eight fours of rows and then of tokens.
var<workgroup> tile: array<vec4f, 1024>;

// Neighbouring threads write columns that are four apart, which this keeps out of each other's banks.
fn cell(col: u32, four: u32) -> u32 {
    return 16u * col + (four ^ (col / 4u % 8u));
}

// Of four tokens, in fours of values.
fn quad_starts(token: u32, batch: u32) -> vec4u {
    let first = vec2u(x_start(token, batch) / 4u, x_start(token + 1u, batch) / 4u);
    return vec4u(first, vec2u(x_start(token + 2u, batch) / 4u, x_start(token + 3u, batch) / 4u));
}

struct Words {
    a: vec4u,
    b: vec4u,
    c: vec4u,
    d: vec4u,
}

// `own` are rows, or where tokens start.
fn fetch(are_rows: bool, own: vec4u, wanted: u32) -> Words {
    let col = min(wanted, args.weights.cols - 4u);
    if are_rows {
        return Words(
            fetched(FORMAT, own.x, col),
            fetched(FORMAT, own.y, col),
            fetched(FORMAT, own.z, col),
            fetched(FORMAT, own.w, col),
        );
    }
    return Words(
        bitcast<vec4u>(x[own.x + col / 4u]),
        bitcast<vec4u>(x[own.y + col / 4u]),
        bitcast<vec4u>(x[own.z + col / 4u]),
        bitcast<vec4u>(x[own.w + col / 4u]),
    );
}

fn values_of(words: Words, are_rows: bool, own: vec4u, col: u32) -> Square {
    if col >= args.weights.cols {
        // Adding −0 · +0 changes no chain, not even a zero's sign.
        let zeros = bitcast<vec4f>(vec4u(u32(are_rows) << 31u));
        return Square(zeros, zeros, zeros, zeros);
    }
    if are_rows {
        return Square(
            widened(FORMAT, words.a, own.x, col),
            widened(FORMAT, words.b, own.y, col),
            widened(FORMAT, words.c, own.z, col),
            widened(FORMAT, words.d, own.w, col),
        );
    }
    return Square(bitcast<vec4f>(words.a), bitcast<vec4f>(words.b), bitcast<vec4f>(words.c), bitcast<vec4f>(words.d));
}

// Of the sum that `thread` finishes.
fn lanes_from(lane: u32, thread: u32) -> vec4f {
    let at = 64u * lane + thread / 4u;
    let part = thread % 4u;
    return vec4f(tile[at][part], tile[at + 64u][part], tile[at + 128u][part], tile[at + 192u][part]);
}

// The threads' chains make up 16 rows by 16 tokens.
fn finish(chains: Square, row: u32, token: u32, batch: u32, thread: u32) {
    let at = thread / 16u * 64u + thread % 16u;
    tile[at] = chains.a;
    tile[at + 16u] = chains.b;
    tile[at + 32u] = chains.c;
    tile[at + 48u] = chains.d;
    workgroupBarrier();
    let sum = add_quads(lanes_from(0u, thread), lanes_from(4u, thread), lanes_from(8u, thread), lanes_from(12u, thread));
    put(FORMAT, row + thread % 16u, token + thread / 16u % 4u * 4u + thread / 64u, batch, sum);
    workgroupBarrier();
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let band = min(BAND, (args.tokens + 31u) / 32u);
    let row = group.x / band * 32u;
    let token = (group.y * band + group.x % band) * 32u;
    if token >= args.tokens {
        return;
    }
    let four = thread / 16u;
    let are_rows = four < 8u;
    var own: vec4u;
    if are_rows {
        let top = row + 4u * four;
        let upper = vec2u(weight_row(top, group.z), weight_row(top + 1u, group.z));
        own = vec4u(upper, vec2u(weight_row(top + 2u, group.z), weight_row(top + 3u, group.z)));
    } else {
        own = quad_starts(token + 4u * (four - 8u), group.z);
    }
    let own_col = thread % 16u * 4u;

    var low_early = Square();
    var low_late = Square();
    var high_early = Square();
    var high_late = Square();
    var words = fetch(are_rows, own, own_col);
    for (var first = 0u; first < args.weights.cols; first += 64u) {
        let columns = transposed(values_of(words, are_rows, own, first + own_col));
        let at = cell(own_col, four);
        tile[at] = columns.a;
        tile[at + 16u] = columns.b;
        tile[at + 32u] = columns.c;
        tile[at + 48u] = columns.d;
        workgroupBarrier();
        words = fetch(are_rows, own, first + 64u + own_col);
        let rows_at = cell(thread / 16u, thread % 4u);
        let tokens_at = cell(thread / 16u, 8u + thread / 4u % 4u);
        for (var step = 0u; step < 4u; step++) {
            // 16 columns on, `cell` swaps the halves.
            let near = 256u * step + step % 2u * 4u;
            let low = tile[rows_at + near];
            let high = tile[rows_at + (near ^ 4u)];
            let early = tile[tokens_at + near];
            let late = tile[tokens_at + (near ^ 4u)];
            low_early = with_outer_product(low_early, early, low);
            low_late = with_outer_product(low_late, late, low);
            high_early = with_outer_product(high_early, early, high);
            high_late = with_outer_product(high_late, late, high);
        }
        workgroupBarrier();
    }
    finish(low_early, row, token, group.z, thread);
    finish(low_late, row, token + 16u, group.z, thread);
    finish(high_early, row + 16u, token, group.z, thread);
    finish(high_late, row + 16u, token + 16u, group.z, thread);
}
