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
    for (var first = thread; thread < 16u && first < padded(args.width); first += 16u * ROW_AHEAD) {
        var operands: array<vec4f, ROW_AHEAD>;
        for (var step = 0u; step < ROW_AHEAD; step++) {
            let col = min(first + 16u * step, args.width - 1u);
            operands[step] = vec4f(norm[col], projection[col], source(index, row * args.width + col), 0.0);
        }
        for (var step = 0u; step < ROW_AHEAD; step++) {
            let col = first + 16u * step;
            let own = select(vec4f(0.0), operands[step], col < args.width);
            product = select(product, fma(own.x * own.y, own.z, product), col < padded(args.width));
            squares = fma(own.z, own.z, squares);
        }
    }
    let score = add_lanes(product, thread, 0u) * inverse_rms(add_lanes(squares, thread, 0u), args.width, args.epsilon);
    if thread == 0u {
        scores[row * args.sources + args.first + index] = score;
    }
}
