// Rows of `width` values. In `out`, the rows of each of `groups` lie together.

struct Args {
    count: u32,
    width: u32,
    out_at: u32,
    out_stride: u32,
    source_at: u32,
    source_stride: u32,
    groups: u32,
    group_stride: u32,
}

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read_write> out: array<u32>;
@group(0) @binding(1) var<storage, read> source: array<u32>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let at = flat(id);
    if at < args.count {
        let row = at / args.width;
        let col = at % args.width;
        let start = args.out_at + row / args.groups * args.out_stride + row % args.groups * args.group_stride;
        out[start + col] = source[args.source_at + row * args.source_stride + col];
    }
}
