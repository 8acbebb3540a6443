// A group for each of [rows, bound sources]. Scores are [rows, all sources].

struct Args { count: u32, width: u32, first: u32, bound: u32, sources: u32, epsilon: f32 }

var<immediate> args: Args;
@group(0) @binding(8) var<storage, read_write> scores: array<f32>;
@group(0) @binding(9) var<storage, read> norm: array<f32>;
@group(0) @binding(10) var<storage, read> projection: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    if piece_of(group) >= args.count {
        return;
    }
    let row = piece_of(group) / args.bound;
    let index = piece_of(group) % args.bound;
    var product = 0.0;
    var squares = 0.0;
    for (var col = thread; thread < 16u && col < padded(args.width); col += 16u) {
        var probe = 0.0;
        var value = 0.0;
        if col < args.width {
            probe = norm[col] * projection[col];
            value = source(index, row * args.width + col);
        }
        product = fma(probe, value, product);
        squares = fma(value, value, squares);
    }
    let score = add_lanes(product, thread, 0u) * inverse_rms(add_lanes(squares, thread, 0u), args.width, args.epsilon);
    if thread == 0u {
        scores[row * args.sources + args.first + index] = score;
    }
}
