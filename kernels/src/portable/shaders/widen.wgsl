// Rows of a table by id. These weights are its rows from `first_row` on.

struct Args { weights: Weights, count: u32, first_row: u32, is_scaled: u32 }

var<immediate> args: Args;
@group(0) @binding(2) var<storage, read_write> out: array<f32>;
@group(0) @binding(3) var<storage, read> ids: array<u32>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let at = flat(id);
    if at >= args.count {
        return;
    }
    let row = ids[at / args.weights.cols] - args.first_row;
    if row < args.weights.rows {
        let format = select(F32, args.weights.format, args.is_scaled != 0u);
        out[at] = with_row_scale(format, row, weight(row, at % args.weights.cols));
    }
}
