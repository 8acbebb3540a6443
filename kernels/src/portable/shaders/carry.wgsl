// From the host's memory to the card's, 8 bytes a thread.

struct Args { count: u32, out_at: u32, source_at: u32 }

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read_write> out: array<vec2u>;
@group(0) @binding(1) var<storage, read> source: array<vec2u>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let at = flat(id);
    if at < args.count {
        out[args.out_at + at] = source[args.source_at + at];
    }
}
