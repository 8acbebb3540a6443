// What the products share. A batch is a group of heads, and has rows of the weights to itself.

struct Args {
    weights: Weights,
    batch_rows: u32,
    tokens: u32,
    // The tokens of one batch that lie side by side, and those of all the batches.
    inner: u32,
    outer: u32,
    x_at: u32,
    out_at: u32,
    out_stride: u32,
}

var<immediate> args: Args;
@group(0) @binding(2) var<storage, read_write> out: array<f32>;

// Tokens and rows past the end repeat the last, and are not written.
fn place(token: u32, batch: u32) -> u32 {
    let own = min(token, args.tokens - 1u);
    return own / args.inner * args.outer + batch * args.inner + own % args.inner;
}

fn x_start(token: u32, batch: u32) -> u32 {
    return args.x_at + place(token, batch) * args.weights.cols;
}

fn weight_row(row: u32, batch: u32) -> u32 {
    return batch * args.batch_rows + min(row, args.weights.rows - 1u);
}

fn put(format: u32, row: u32, token: u32, batch: u32, sum: f32) {
    if row < args.weights.rows && token < args.tokens {
        out[args.out_at + place(token, batch) * args.out_stride + row] = with_row_scale(format, weight_row(row, batch), sum);
    }
}
