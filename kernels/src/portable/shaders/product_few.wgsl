// 16 rows by TOKENS tokens, which is 1 or 4, and 128 columns at a time. A thread has one lane of a row. That leaves few
// threads, so they load the next columns together while they multiply these.

@group(0) @binding(3) var<storage, read> x: array<vec4f>;

// Keeps two rows out of each other's banks.
const PITCH = 36u;

var<workgroup> tile: array<vec4f, 16u * PITCH>;
// [TOKENS, 32]
var<workgroup> tokens: array<vec4f, 32u * TOKENS>;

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
    let values = vec4f(tokens[at][part], tokens[at + 32u][part], tokens[at + 64u][part], tokens[at + 96u][part]);
    return fma(vec4f(factor), values, chains);
}

fn through_tile(chains: vec4f, thread: u32) -> vec4f {
    let halfway = advanced(advanced(advanced(advanced(chains, 0u, thread), 1u, thread), 2u, thread), 3u, thread);
    return advanced(advanced(advanced(advanced(halfway, 4u, thread), 5u, thread), 6u, thread), 7u, thread);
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
    let loads_token = thread < 32u * TOKENS;
    let start = x_start(token + thread / 32u % TOKENS, group.z);
    let token_col = thread % 32u * 4u;

    var early = fetched(FORMAT, own_row, min(4u * lane, last));
    var late = fetched(FORMAT, own_row, min(4u * lane + 64u, last));
    var values = x[(start + min(token_col, last)) / 4u];
    var chains = vec4f(0.0);
    let own_at = thread / 16u * PITCH + lane;
    var first = 0u;
    for (; first + 128u < args.weights.cols; first += 128u) {
        let col = first + 4u * lane;
        tile[own_at] = widened(FORMAT, early, own_row, col);
        tile[own_at + 16u] = widened(FORMAT, late, own_row, col + 64u);
        if loads_token {
            tokens[thread] = values;
        }
        workgroupBarrier();
        early = fetched(FORMAT, own_row, min(col + 128u, last));
        late = fetched(FORMAT, own_row, min(col + 192u, last));
        if loads_token {
            values = x[(start + min(first + 128u + token_col, last)) / 4u];
        }
        chains = through_tile(chains, thread);
        workgroupBarrier();
    }
    tile[own_at] = weights_or_padding(early, own_row, first + 4u * lane);
    tile[own_at + 16u] = weights_or_padding(late, own_row, first + 4u * lane + 64u);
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
