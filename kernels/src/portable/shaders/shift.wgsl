// The convolutions' histories after some `added` values of their rows, with a thread for each of [3, kept values].

struct Args { count: u32, rows_at: u32, added: u32 }

var<immediate> args: Args;
@group(0) @binding(6) var<storage, read_write> next_query_history: array<u32>;
@group(0) @binding(7) var<storage, read_write> next_key_history: array<u32>;
@group(0) @binding(8) var<storage, read_write> next_value_history: array<u32>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if flat(id) >= args.count {
        return;
    }
    let kept = args.count / 3u;
    let part = flat(id) / kept;
    let at = flat(id) % kept;
    let bits = input_bits(part, at + args.added, kept, args.rows_at);
    switch part {
        case 0u: { next_query_history[at] = bits; }
        case 1u: { next_key_history[at] = bits; }
        default: { next_value_history[at] = bits; }
    }
}
