// The product of two panels: 16 ordinary products, one for each lane, and a tree of additions. A group has 128 rows by
// 64 tokens, and a thread four squares of them that lie half a tile apart.

struct Args {
    rows: u32,
    tokens: u32,
    depth: u32,
    row_width: u32,
    token_width: u32,
    out_at: u32,
    out_stride: u32,
    is_scaled: u32,
    scales_at: u32,
}

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read> row_panel: array<vec4f>;
@group(0) @binding(1) var<storage, read> token_panel: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> out: array<f32>;
@group(0) @binding(3) var<storage, read> scales: array<f32>;

// [2, 8 steps, the rows or the tokens]. One half is filled while the other is multiplied.
var<workgroup> rows_in: array<vec4f, 512>;
var<workgroup> tokens_in: array<vec4f, 256>;

struct Chains {
    low_early: Square,
    low_late: Square,
    high_early: Square,
    high_late: Square,
}

// `at` is the thread's place in both halves' first step.
fn advanced(chains: Chains, at: vec2u, step: u32) -> Chains {
    let low = rows_in[at.x + 32u * step];
    let high = rows_in[at.x + 32u * step + 16u];
    let early = tokens_in[at.y + 16u * step];
    let late = tokens_in[at.y + 16u * step + 8u];
    return Chains(
        with_outer_product(chains.low_early, early, low),
        with_outer_product(chains.low_late, late, low),
        with_outer_product(chains.high_early, early, high),
        with_outer_product(chains.high_late, late, high),
    );
}

fn added(first: Square, second: Square) -> Square {
    return Square(first.a + second.a, first.b + second.b, first.c + second.c, first.d + second.d);
}

fn put_token(sums: vec4f, first_row: u32, token: u32) {
    for (var row = first_row; token < args.tokens && row < min(first_row + 4u, args.rows); row++) {
        var sum = sums[row - first_row];
        if args.is_scaled != 0u {
            sum *= scales[args.scales_at + row];
        }
        out[args.out_at + token * args.out_stride + row] = sum;
    }
}

fn put(sums: Square, row: u32, token: u32) {
    put_token(sums.a, row, token);
    put_token(sums.b, row, token + 1u);
    put_token(sums.c, row, token + 2u);
    put_token(sums.d, row, token + 3u);
}

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let own = vec2u(thread / 32u % 2u * 8u + thread % 8u, thread / 64u * 4u + thread % 32u / 8u);
    let rows_at = thread / 32u * (args.row_width / 4u) + 32u * group.y + thread % 32u;
    let tokens_at = thread / 16u * (args.token_width / 4u) + 16u * group.x + thread % 16u;
    var first_rows = row_panel[rows_at];
    var later_rows = row_panel[rows_at + args.row_width];
    var tokens = token_panel[tokens_at];

    // The sums that wait for their partners in the tree.
    var waiting: array<Chains, 4>;
    var chains: Chains;
    let stages = args.depth / 8u;
    for (var turn = 0u; turn < 16u; turn++) {
        chains = Chains();
        for (var stage = turn * stages; stage < (turn + 1u) * stages; stage++) {
            let side = stage % 2u;
            rows_in[256u * side + thread] = first_rows;
            rows_in[256u * side + 128u + thread] = later_rows;
            tokens_in[128u * side + thread] = tokens;
            let next = 2u * min(stage + 1u, 16u * stages - 1u);
            first_rows = row_panel[rows_at + next * args.row_width];
            later_rows = row_panel[rows_at + (next + 1u) * args.row_width];
            tokens = token_panel[tokens_at + next * args.token_width];
            workgroupBarrier();
            let at = vec2u(256u * side + own.x, 128u * side + own.y);
            chains = advanced(advanced(advanced(advanced(chains, at, 0u), at, 1u), at, 2u), at, 3u);
            chains = advanced(advanced(advanced(advanced(chains, at, 4u), at, 5u), at, 6u), at, 7u);
        }
        var level = 0u;
        for (; ((turn >> level) & 1u) == 1u; level++) {
            chains.low_early = added(waiting[level].low_early, chains.low_early);
            chains.low_late = added(waiting[level].low_late, chains.low_late);
            chains.high_early = added(waiting[level].high_early, chains.high_early);
            chains.high_late = added(waiting[level].high_late, chains.high_late);
        }
        if level < 4u {
            waiting[level] = chains;
        }
    }
    let row = 128u * group.y + 4u * own.x;
    let token = 64u * group.x + 4u * own.y;
    put(chains.low_early, row, token);
    put(chains.low_late, row, token + 32u);
    put(chains.high_early, row + 64u, token);
    put(chains.high_late, row + 64u, token + 32u);
}
