// A product of any shape and format: 4 rows by one token, with a thread for each lane.

@group(0) @binding(3) var<storage, read> x: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = 4u * group.x + thread / 16u;
    let own_row = weight_row(row, group.z);
    let start = x_start(group.y, group.z);
    var chain = 0.0;
    for (var col = thread % 16u; col < padded(args.weights.cols); col += 16u) {
        var factor = 0.0;
        var value = 0.0;
        if col < args.weights.cols {
            factor = weight(own_row, col);
            value = x[start + col];
        }
        chain = fma(factor, value, chain);
    }
    let sum = add_lanes(chain, thread, thread & ~15u);
    if thread % 16u == 0u {
        put(args.weights.format, row, group.y, group.z, sum);
    }
}
