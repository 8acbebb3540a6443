// The index scores of one page's positions, from each head's products with their keys.

struct Args { count: u32, depth: u32, heads: u32, first_row: u32, first: u32, len: u32 }

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read_write> scores: array<f32>;
@group(0) @binding(1) var<storage, read> products: array<f32>;
@group(0) @binding(2) var<storage, read> weights: array<f32>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let at = flat(id);
    if at < args.count {
        let row = at / args.depth;
        let position = at % args.depth;
        var score = 0.0;
        for (var head = 0u; head < args.heads; head++) {
            let product = products[(row * args.heads + head) * PAGE_ROWS + position];
            let weight = weights[(args.first_row + row) * args.heads + head];
            score = fma(weight, select(product, 0.0, product < 0.0), score);
        }
        scores[row * args.len + args.first + position] = score;
    }
}
