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
    for (var first = thread; thread < 16u && first < args.width; first += 16u * ROW_AHEAD) {
        var values: array<f32, ROW_AHEAD>;
        for (var step = 0u; step < ROW_AHEAD; step++) {
            values[step] = x[start + min(first + 16u * step, args.width - 1u)];
        }
        for (var step = 0u; step < ROW_AHEAD; step++) {
            squares = select(squares, fma(values[step], values[step], squares), first + 16u * step < args.width);
        }
    }
    let factor = inverse_rms(add_lanes(squares, thread, 0u), args.width, args.epsilon);
    for (var first = thread; first < args.width; first += 64u * ROW_AHEAD) {
        var values: array<f32, ROW_AHEAD>;
        for (var step = 0u; step < ROW_AHEAD; step++) {
            let col = min(first + 64u * step, args.width - 1u);
            values[step] = x[start + col] * factor * weights[col];
        }
        for (var step = 0u; step < ROW_AHEAD; step++) {
            if first + 64u * step < args.width {
                out[start + first + 64u * step] = values[step];
            }
        }
    }
}
