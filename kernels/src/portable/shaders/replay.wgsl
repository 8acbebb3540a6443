// A thread for each value of KDA's memory.

struct Args { count: u32, dim: u32, first_row: u32, end_row: u32 }

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read_write> memory: array<f32>;
@group(0) @binding(1) var<storage, read> updates: array<f32>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let at = flat(id);
    if at >= args.count {
        return;
    }
    let dim = args.dim;
    let channel = at / dim % dim;
    var value = memory[at];
    for (var row = args.first_row; row < args.end_row; row++) {
        let decays = 3u * (row * (args.count / dim) + at / (dim * dim) * dim);
        value = fma(updates[decays + dim + channel], updates[decays + 2u * dim + at % dim], updates[decays + channel] * value);
    }
    memory[at] = value;
}
