// Adds a page's weighted values to the totals. A thread has four of a group's queries, and every 16th of 64 columns.

struct Args {
    count: u32,
    page: Page,
    group_heads: u32,
    group_queries: u32,
    page_width: u32,
    value_at: u32,
    value_width: u32,
    out_at: u32,
    is_last: u32,
}

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read_write> out: array<f32>;
@group(0) @binding(1) var<storage, read> scores: array<vec4f>;
@group(0) @binding(2) var<storage, read> masses: array<vec4f>;
@group(0) @binding(3) var<storage, read> rows: array<f32>;

fn query_of(index: u32, group: u32) -> u32 {
    let own = min(index, args.group_queries - 1u);
    return own / args.group_heads * args.page.heads + group * args.group_heads + own % args.group_heads;
}

fn values_at(start: u32, position: u32, cols: vec4u) -> vec4f {
    let at = start + position * args.page_width;
    return vec4f(rows[at + cols.x], rows[at + cols.y], rows[at + cols.z], rows[at + cols.w]);
}

// Positions past a query's depth may hold anything, so they are left out and not multiplied by zero.
fn advanced(sums: vec4f, query: u32, depth: u32, position: u32, values: vec4f) -> vec4f {
    let score = scores[(query * PAGE_ROWS + position) / 4u][position % 4u];
    return select(sums, fma(vec4f(score), values, sums), position < depth);
}

fn finish(sums: vec4f, index: u32, group: u32, first_col: u32) {
    let query = query_of(index, group);
    let mass = masses[query];
    for (var col = first_col; index < args.group_queries && col < min(first_col + 64u, args.value_width); col += 16u) {
        let at = args.out_at + query * args.value_width + col;
        var total = select(out[at], 0.0, args.page.first == 0u);
        if depth_of(query) > 0u {
            total = fma(mass.w, sums[(col - first_col) / 16u], mass.z * total);
        }
        if args.is_last != 0u {
            total = divide(total, mass.y);
        }
        out[at] = total;
    }
}

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if flat(id) >= args.count {
        return;
    }
    let col_blocks = (args.value_width + 63u) / 64u;
    let query_fours = (args.group_queries + 3u) / 4u;
    let index = flat(id) / 16u % query_fours * 4u;
    let block = flat(id) / 16u / query_fours;
    let col = block % col_blocks * 64u + flat(id) % 16u;
    let group = block / col_blocks;
    let queries = vec4u(
        query_of(index, group),
        query_of(index + 1u, group),
        query_of(index + 2u, group),
        query_of(index + 3u, group),
    );
    let depths = vec4u(depth_of(queries.x), depth_of(queries.y), depth_of(queries.z), depth_of(queries.w));
    let last = args.value_width - 1u;
    let cols = vec4u(min(col, last), min(col + 16u, last), min(col + 32u, last), min(col + 48u, last));
    let start = group * PAGE_ROWS * args.page_width + args.value_at;
    var sums = Square();
    var position = 0u;
    for (; position + 4u <= depths.x; position += 4u) {
        let at = queries * vec4u(PAGE_ROWS / 4u) + vec4u(position / 4u);
        let shares = transposed(Square(scores[at.x], scores[at.y], scores[at.z], scores[at.w]));
        sums = with_outer_product(sums, shares.a, values_at(start, position, cols));
        sums = with_outer_product(sums, shares.b, values_at(start, position + 1u, cols));
        sums = with_outer_product(sums, shares.c, values_at(start, position + 2u, cols));
        sums = with_outer_product(sums, shares.d, values_at(start, position + 3u, cols));
    }
    for (; position < depths.w; position++) {
        let values = values_at(start, position, cols);
        sums.a = advanced(sums.a, queries.x, depths.x, position, values);
        sums.b = advanced(sums.b, queries.y, depths.y, position, values);
        sums.c = advanced(sums.c, queries.z, depths.z, position, values);
        sums.d = advanced(sums.d, queries.w, depths.w, position, values);
    }
    finish(sums.a, index, group, col);
    finish(sums.b, index + 1u, group, col);
    finish(sums.c, index + 2u, group, col);
    finish(sums.d, index + 3u, group, col);
}
