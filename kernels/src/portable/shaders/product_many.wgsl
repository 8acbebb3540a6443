// 32 rows by 32 tokens, 64 columns at a time. A thread has one lane of 8 rows by 8 tokens.

@group(0) @binding(3) var<storage, read> x: array<vec4f>;

// [16, 64]: for eight fours of rows and then of tokens, their values in each column.
var<workgroup> tile: array<vec4f, 1024>;

// Four rows for each of four tokens, or four columns for each of four rows.
struct Square {
    a: vec4f,
    b: vec4f,
    c: vec4f,
    d: vec4f,
}

fn advanced(chains: Square, weights: vec4f, tokens: vec4f) -> Square {
    return Square(
        fma(weights, vec4f(tokens.x), chains.a),
        fma(weights, vec4f(tokens.y), chains.b),
        fma(weights, vec4f(tokens.z), chains.c),
        fma(weights, vec4f(tokens.w), chains.d),
    );
}

fn load(group: vec3u, four: u32, col: u32) -> Square {
    if four < 8u {
        let row = 32u * group.x + 4u * four;
        return Square(
            quad(FORMAT, weight_row(row, group.z), col),
            quad(FORMAT, weight_row(row + 1u, group.z), col),
            quad(FORMAT, weight_row(row + 2u, group.z), col),
            quad(FORMAT, weight_row(row + 3u, group.z), col),
        );
    }
    let token = 32u * group.y + 4u * (four - 8u);
    return Square(
        x[(x_start(token, group.z) + col) / 4u],
        x[(x_start(token + 1u, group.z) + col) / 4u],
        x[(x_start(token + 2u, group.z) + col) / 4u],
        x[(x_start(token + 3u, group.z) + col) / 4u],
    );
}

// Lanes 8 and 4 apart.
fn quarter(at: u32) -> vec4f {
    return (tile[at] + tile[at + 8u]) + (tile[at + 4u] + tile[at + 12u]);
}

fn finish(chains: Square, row: u32, token: u32, batch: u32, thread: u32) {
    let first = thread / 16u * 64u;
    let lane = thread % 16u;
    tile[first + lane] = chains.a;
    tile[first + 16u + lane] = chains.b;
    tile[first + 32u + lane] = chains.c;
    tile[first + 48u + lane] = chains.d;
    workgroupBarrier();
    let own = first + lane / 4u * 16u;
    let sums = (quarter(own) + quarter(own + 2u)) + (quarter(own + 1u) + quarter(own + 3u));
    put(FORMAT, row + lane % 4u, token + lane / 4u, batch, sums[lane % 4u]);
    workgroupBarrier();
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let lane = thread % 16u;
    let row_eight = thread / 16u % 4u;
    let token_eight = thread / 64u;
    var low_early = Square();
    var low_late = Square();
    var high_early = Square();
    var high_late = Square();
    for (var first = 0u; first < args.weights.cols; first += 64u) {
        let cols = min(64u, args.weights.cols - first);
        if 4u * lane < cols {
            let loaded = load(group, thread / 16u, first + 4u * lane);
            tile[4u * thread] = vec4f(loaded.a.x, loaded.b.x, loaded.c.x, loaded.d.x);
            tile[4u * thread + 1u] = vec4f(loaded.a.y, loaded.b.y, loaded.c.y, loaded.d.y);
            tile[4u * thread + 2u] = vec4f(loaded.a.z, loaded.b.z, loaded.c.z, loaded.d.z);
            tile[4u * thread + 3u] = vec4f(loaded.a.w, loaded.b.w, loaded.c.w, loaded.d.w);
        }
        workgroupBarrier();
        for (var col = lane; col < cols; col += 16u) {
            let low = tile[128u * row_eight + col];
            let high = tile[128u * row_eight + 64u + col];
            let early = tile[512u + 128u * token_eight + col];
            let late = tile[576u + 128u * token_eight + col];
            low_early = advanced(low_early, low, early);
            low_late = advanced(low_late, low, late);
            high_early = advanced(high_early, high, early);
            high_late = advanced(high_late, high, late);
        }
        workgroupBarrier();
    }
    let row = 32u * group.x + 8u * row_eight;
    let token = 32u * group.y + 8u * token_eight;
    finish(low_early, row, token, group.z, thread);
    finish(low_late, row, token + 4u, group.z, thread);
    finish(high_early, row + 4u, token, group.z, thread);
    finish(high_late, row + 4u, token + 4u, group.z, thread);
}
