// Gives each head's query or key a length.

struct Args { count: u32, dim: u32, at: u32, stride: u32, size: f32 }

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read_write> x: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    if piece_of(group) >= args.count {
        return;
    }
    let start = piece_of(group) * args.stride + args.at;
    var squares = 0.0;
    for (var col = thread; thread < 16u && col < args.dim; col += 16u) {
        squares = fma(x[start + col], x[start + col], squares);
    }
    let factor = divide(args.size, root(add_lanes(squares, thread, 0u) + 1e-6f));
    for (var col = thread; thread < 16u && col < args.dim; col += 16u) {
        x[start + col] *= factor;
    }
}
