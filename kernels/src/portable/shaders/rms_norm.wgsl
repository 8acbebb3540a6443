struct Args { count: u32, width: u32, epsilon: f32 }

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read_write> out: array<f32>;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read> weights: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    if piece_of(group) >= args.count {
        return;
    }
    let start = piece_of(group) * args.width;
    var squares = 0.0;
    for (var col = thread; thread < 16u && col < args.width; col += 16u) {
        squares = fma(x[start + col], x[start + col], squares);
    }
    let factor = inverse_rms(add_lanes(squares, thread, 0u), args.width, args.epsilon);
    for (var col = thread; col < args.width; col += 64u) {
        out[start + col] = x[start + col] * factor * weights[col];
    }
}
