struct Args { count: u32, width: u32, first: u32, bound: u32, sources: u32 }

var<immediate> args: Args;
@group(0) @binding(8) var<storage, read_write> out: array<f32>;
@group(0) @binding(9) var<storage, read> shares: array<f32>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let at = flat(id);
    if at >= args.count {
        return;
    }
    var sum = select(out[at], 0.0, args.first == 0u);
    for (var index = 0u; index < args.bound; index++) {
        sum = fma(shares[at / args.width * args.sources + args.first + index], source(index, at), sum);
    }
    out[at] = sum;
}
