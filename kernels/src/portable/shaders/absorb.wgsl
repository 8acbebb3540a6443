// A thread for each value of [rows, heads, rank + shared].

struct Args { weights: Weights, count: u32, first: u32, heads: u32, plain: u32, direct: u32, value: u32 }

var<immediate> args: Args;
@group(0) @binding(2) var<storage, read_write> out: array<f32>;
@group(0) @binding(3) var<storage, read> queries: array<f32>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if flat(id) >= args.count {
        return;
    }
    let at = args.first + flat(id);
    let rank = args.weights.cols;
    let place = at / (rank + args.direct);
    let col = at % (rank + args.direct);
    let query = place * (args.plain + args.direct);
    if col >= rank {
        out[at] = queries[query + args.plain + col - rank];
        return;
    }
    let first_row = place % args.heads * (args.plain + args.value);
    var sum = 0.0;
    for (var row = 0u; row < args.plain; row++) {
        sum = fma(queries[query + row], weight(first_row + row, col), sum);
    }
    out[at] = sum;
}
