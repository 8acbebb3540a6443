// 16 rows by TOKENS tokens, which is 1 or 4. A thread has four of a row's lanes.

@group(0) @binding(3) var<storage, read> x: array<vec4f>;

// The order of additions allows few threads, so each must have many loads under way to keep the memory busy.
const AHEAD = 8u;

var<workgroup> quads: array<vec4f, 64>;

// `at` counts fours of columns.
fn advanced(chains: Square, words: vec4u, row: u32, starts: vec4u, at: u32) -> Square {
    let weights = widened(FORMAT, words, row, 4u * at);
    var next = chains;
    next.a = fma(weights, x[starts.x + at], chains.a);
    if TOKENS > 1u {
        next.b = fma(weights, x[starts.y + at], chains.b);
        next.c = fma(weights, x[starts.z + at], chains.c);
        next.d = fma(weights, x[starts.w + at], chains.d);
    }
    return next;
}

fn finish(chains: vec4f, row: u32, token: u32, batch: u32, thread: u32) {
    quads[thread] = chains;
    workgroupBarrier();
    if thread % 4u == 0u {
        put(FORMAT, row, token, batch, add_quads(chains, quads[thread + 1u], quads[thread + 2u], quads[thread + 3u]));
    }
    workgroupBarrier();
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = 16u * group.x + thread / 4u;
    let own_row = weight_row(row, group.z);
    let token = TOKENS * group.y;
    let starts = quad_starts(token, group.z);
    var chains = Square();
    var at = thread % 4u;
    for (; at + 4u * (AHEAD - 1u) < args.weights.cols / 4u; at += 4u * AHEAD) {
        var words: array<vec4u, AHEAD>;
        for (var step = 0u; step < AHEAD; step++) {
            words[step] = fetched(FORMAT, own_row, 4u * at + 16u * step);
        }
        for (var step = 0u; step < AHEAD; step++) {
            chains = advanced(chains, words[step], own_row, starts, at + 4u * step);
        }
    }
    for (; at < args.weights.cols / 4u; at += 4u) {
        chains = advanced(chains, fetched(FORMAT, own_row, 4u * at), own_row, starts, at);
    }
    finish(chains.a, row, token, group.z, thread);
    if TOKENS > 1u {
        finish(chains.b, row, token + 1u, group.z, thread);
        finish(chains.c, row, token + 2u, group.z, thread);
        finish(chains.d, row, token + 3u, group.z, thread);
    }
}
