// KDA's recurrence over some rows. A thread has one value channel of a head, and turns its values into corrections.

struct Args { count: u32, dim: u32, first_row: u32, end_row: u32 }

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read_write> out: array<f32>;
@group(0) @binding(1) var<storage, read_write> updates: array<f32>;
@group(0) @binding(2) var<storage, read_write> memory: array<f32>;
@group(0) @binding(3) var<storage, read> queries: array<f32>;
@group(0) @binding(4) var<storage, read> strengths: array<f32>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if flat(id) >= args.count {
        return;
    }
    let dim = args.dim;
    let head = flat(id) / dim;
    let col = flat(id) % dim;
    let column = head * dim * dim + col;
    for (var row = args.first_row; row < args.end_row; row++) {
        let place = row * (args.count / dim) + head;
        let decays = 3u * place * dim;
        let keys = decays + dim;
        var recalled = 0.0;
        for (var channel = 0u; channel < dim; channel++) {
            recalled = fma(updates[keys + channel], updates[decays + channel] * memory[column + channel * dim], recalled);
        }
        let correction = sigmoid(strengths[place]) * (updates[keys + dim + col] - recalled);
        updates[keys + dim + col] = correction;
        var sum = 0.0;
        for (var channel = 0u; channel < dim; channel++) {
            let at = column + channel * dim;
            let updated = fma(updates[keys + channel], correction, updates[decays + channel] * memory[at]);
            memory[at] = updated;
            sum = fma(queries[place * dim + channel], updated, sum);
        }
        out[place * dim + col] = sum;
    }
}
