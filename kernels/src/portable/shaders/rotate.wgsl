// A thread for each of [rows, heads, pairs].

struct Args { count: u32, heads: u32, head_width: u32, pairs: u32, step: u32, partner: u32 }

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read_write> x: array<f32>;
@group(0) @binding(1) var<storage, read> table: array<vec2f>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if flat(id) >= args.count {
        return;
    }
    let head = flat(id) / args.pairs;
    let pair = flat(id) % args.pairs;
    let turn = table[head / args.heads * args.pairs + pair];
    let at = (head + 1u) * args.head_width - 2u * args.pairs + pair * args.step;
    let a = x[at];
    let b = x[at + args.partner];
    x[at] = a * turn.x - b * turn.y;
    x[at + args.partner] = b * turn.x + a * turn.y;
}
