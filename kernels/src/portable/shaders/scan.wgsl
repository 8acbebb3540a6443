// For heads of any size.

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
