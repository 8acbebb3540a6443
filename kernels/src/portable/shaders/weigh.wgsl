// Adds a page's weighted values to the totals. A thread has four of a group's queries and four columns.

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
@group(0) @binding(1) var<storage, read> scores: array<f32>;
@group(0) @binding(2) var<storage, read> masses: array<vec4f>;
@group(0) @binding(3) var<storage, read> rows: array<f32>;

fn query_of(index: u32, group: u32) -> u32 {
    let own = min(index, args.group_queries - 1u);
    return own / args.group_heads * args.page.heads + group * args.group_heads + own % args.group_heads;
}

// Positions past a query's depth may hold anything, so they are left out and not multiplied by zero.
fn advanced(sums: vec4f, query: u32, depth: u32, position: u32, values: vec4f) -> vec4f {
    return select(sums, fma(vec4f(scores[query * PAGE_ROWS + position]), values, sums), position < depth);
}

fn finish(sums: vec4f, index: u32, group: u32, first_col: u32) {
    let query = query_of(index, group);
    let mass = masses[query];
    for (var col = first_col; index < args.group_queries && col < min(first_col + 4u, args.value_width); col++) {
        let at = args.out_at + query * args.value_width + col;
        var total = select(out[at], 0.0, args.page.first == 0u);
        if depth_of(query) > 0u {
            total = fma(mass.w, sums[col - first_col], mass.z * total);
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
    let col_fours = (args.value_width + 3u) / 4u;
    let query_fours = (args.group_queries + 3u) / 4u;
    let col = flat(id) % col_fours * 4u;
    let index = flat(id) / col_fours % query_fours * 4u;
    let group = flat(id) / col_fours / query_fours;
    let queries = vec4u(
        query_of(index, group),
        query_of(index + 1u, group),
        query_of(index + 2u, group),
        query_of(index + 3u, group),
    );
    let depths = vec4u(depth_of(queries.x), depth_of(queries.y), depth_of(queries.z), depth_of(queries.w));
    let last = args.value_width - 1u;
    let cols = vec4u(col, min(col + 1u, last), min(col + 2u, last), min(col + 3u, last));
    var first = vec4f(0.0);
    var second = vec4f(0.0);
    var third = vec4f(0.0);
    var fourth = vec4f(0.0);
    for (var position = 0u; position < depths.w; position++) {
        let start = (group * PAGE_ROWS + position) * args.page_width + args.value_at;
        let values = vec4f(rows[start + cols.x], rows[start + cols.y], rows[start + cols.z], rows[start + cols.w]);
        first = advanced(first, queries.x, depths.x, position, values);
        second = advanced(second, queries.y, depths.y, position, values);
        third = advanced(third, queries.z, depths.z, position, values);
        fourth = advanced(fourth, queries.w, depths.w, position, values);
    }
    finish(first, index, group, col);
    finish(second, index + 1u, group, col);
    finish(third, index + 2u, group, col);
    finish(fourth, index + 3u, group, col);
}
