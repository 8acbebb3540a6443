// 16 rows by TOKENS tokens, which is 1 or 4. A thread has four of a row's lanes.

@group(0) @binding(3) var<storage, read> x: array<vec4f>;

var<workgroup> quads: array<vec4f, 64>;

fn finish(chains: vec4f, row: u32, token: u32, batch: u32, thread: u32) {
    quads[thread] = chains;
    workgroupBarrier();
    if thread % 4u == 0u {
        put(FORMAT, row, token, batch, add_quads(chains, quads[thread + 1u], quads[thread + 2u], quads[thread + 3u]));
    }
    workgroupBarrier();
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = 16u * group.x + thread / 4u;
    let own_row = weight_row(row, group.z);
    let token = TOKENS * group.y;
    let starts = vec4u(
        x_start(token, group.z) / 4u,
        x_start(token + 1u, group.z) / 4u,
        x_start(token + 2u, group.z) / 4u,
        x_start(token + 3u, group.z) / 4u,
    );
    var first = vec4f(0.0);
    var second = vec4f(0.0);
    var third = vec4f(0.0);
    var fourth = vec4f(0.0);
    for (var at = thread % 4u; at < args.weights.cols / 4u; at += 4u) {
        let weights = quad(FORMAT, own_row, 4u * at);
        first = fma(weights, x[starts.x + at], first);
        if TOKENS > 1u {
            second = fma(weights, x[starts.y + at], second);
            third = fma(weights, x[starts.z + at], third);
            fourth = fma(weights, x[starts.w + at], fourth);
        }
    }
    finish(first, row, token, group.z, thread);
    if TOKENS > 1u {
        finish(second, row, token + 1u, group.z, thread);
        finish(third, row, token + 2u, group.z, thread);
        finish(fourth, row, token + 3u, group.z, thread);
    }
}
