// 16 rows by TOKENS tokens, which is 1 or 4, and 192 columns at a time. A thread has one lane of a row. That leaves few
// threads, so they load the next columns together while they multiply these.

@group(0) @binding(3) var<storage, read> x: array<vec4f>;

// Keeps two rows out of each other's banks.
const PITCH = 52u;

var<workgroup> tile: array<vec4f, 16u * PITCH>;
// [TOKENS, 48]
var<workgroup> tokens: array<vec4f, 48u * TOKENS>;

// Adding −0 · +0 changes no chain, not even a zero's sign.
fn weights_or_padding(words: vec4u, row: u32, col: u32) -> vec4f {
    if col >= args.weights.cols {
        return bitcast<vec4f>(vec4u(SIGN));
    }
    return widened(FORMAT, words, row, col);
}

fn advanced(chains: vec4f, step: u32, thread: u32) -> vec4f {
    let at = 4u * step + thread % 16u / 4u;
    let part = thread % 4u;
    let factor = tile[thread / 16u * PITCH + at][part];
    if TOKENS == 1u {
        return vec4f(fma(factor, tokens[at][part], chains.x), 0.0, 0.0, 0.0);
    }
    let values = vec4f(tokens[at][part], tokens[at + 48u][part], tokens[at + 96u][part], tokens[at + 144u][part]);
    return fma(vec4f(factor), values, chains);
}

fn through_four(chains: vec4f, first: u32, thread: u32) -> vec4f {
    let halfway = advanced(advanced(chains, first, thread), first + 1u, thread);
    return advanced(advanced(halfway, first + 2u, thread), first + 3u, thread);
}

fn through_tile(chains: vec4f, thread: u32) -> vec4f {
    return through_four(through_four(through_four(chains, 0u, thread), 4u, thread), 8u, thread);
}

// Lanes 8 and 4 apart.
fn quarter(at: u32) -> vec4f {
    return (tile[at] + tile[at + 8u]) + (tile[at + 4u] + tile[at + 12u]);
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = 16u * group.x + thread / 16u;
    let own_row = weight_row(row, group.z);
    let token = TOKENS * group.y;
    let lane = thread % 16u;
    let last = args.weights.cols - 4u;
    let loads_token = thread < 48u * TOKENS;
    let start = x_start(token + thread / 48u % TOKENS, group.z);
    let token_col = thread % 48u * 4u;

    var early = fetched(FORMAT, own_row, min(4u * lane, last));
    var middle = fetched(FORMAT, own_row, min(4u * lane + 64u, last));
    var late = fetched(FORMAT, own_row, min(4u * lane + 128u, last));
    var values = x[(start + min(token_col, last)) / 4u];
    var chains = vec4f(0.0);
    let own_at = thread / 16u * PITCH + lane;
    var first = 0u;
    for (; first + 192u < args.weights.cols; first += 192u) {
        let col = first + 4u * lane;
        tile[own_at] = widened(FORMAT, early, own_row, col);
        tile[own_at + 16u] = widened(FORMAT, middle, own_row, col + 64u);
        tile[own_at + 32u] = widened(FORMAT, late, own_row, col + 128u);
        if loads_token {
            tokens[thread] = values;
        }
        workgroupBarrier();
        early = fetched(FORMAT, own_row, min(col + 192u, last));
        middle = fetched(FORMAT, own_row, min(col + 256u, last));
        late = fetched(FORMAT, own_row, min(col + 320u, last));
        if loads_token {
            values = x[(start + min(first + 192u + token_col, last)) / 4u];
        }
        chains = through_tile(chains, thread);
        workgroupBarrier();
    }
    tile[own_at] = weights_or_padding(early, own_row, first + 4u * lane);
    tile[own_at + 16u] = weights_or_padding(middle, own_row, first + 4u * lane + 64u);
    tile[own_at + 32u] = weights_or_padding(late, own_row, first + 4u * lane + 128u);
    if loads_token {
        tokens[thread] = select(vec4f(0.0), values, first + token_col <= last);
    }
    workgroupBarrier();
    chains = through_tile(chains, thread);
    workgroupBarrier();
    tile[thread] = chains;
    workgroupBarrier();
    if lane < TOKENS {
        let at = thread - lane;
        let sums = (quarter(at) + quarter(at + 2u)) + (quarter(at + 1u) + quarter(at + 3u));
        put(FORMAT, row, token + lane, group.z, sums[lane]);
    }
}
