struct Args { count: u32, width: u32, per_row: u32 }

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read_write> out: array<f32>;
@group(0) @binding(1) var<storage, read> results: array<f32>;
@group(0) @binding(2) var<storage, read> weights: array<f32>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let at = flat(id);
    if at >= args.count {
        return;
    }
    let first = at / args.width * args.per_row;
    var sum = 0.0;
    for (var choice = first; choice < first + args.per_row; choice++) {
        sum = fma(weights[choice], results[choice * args.width + at % args.width], sum);
    }
    out[at] = sum;
}
