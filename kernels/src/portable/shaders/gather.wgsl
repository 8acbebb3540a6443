// The listed rows of `source` one below another, or the other way round.

struct Args { count: u32, width: u32, scatters: u32 }

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read_write> out: array<u32>;
@group(0) @binding(1) var<storage, read> source: array<u32>;
@group(0) @binding(2) var<storage, read> rows: array<u32>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let at = flat(id);
    if at < args.count {
        let listed = rows[at / args.width] * args.width + at % args.width;
        out[select(at, listed, args.scatters != 0u)] = source[select(listed, at, args.scatters != 0u)];
    }
}
