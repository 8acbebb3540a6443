// The terms are sorted. The thread of a row's first term adds them all.

struct Args { count: u32, width: u32 }
struct Term { row: u32, source: u32, factor: f32 }

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read_write> total: array<f32>;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read> terms: array<Term>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if flat(id) >= args.count {
        return;
    }
    let first = flat(id) / args.width;
    let col = flat(id) % args.width;
    let row = terms[first].row;
    if first > 0u && terms[first - 1u].row == row {
        return;
    }
    var sum = total[row * args.width + col];
    for (var term = first; term < args.count / args.width && terms[term].row == row; term++) {
        sum = fma(terms[term].factor, x[terms[term].source * args.width + col], sum);
    }
    total[row * args.width + col] = sum;
}
