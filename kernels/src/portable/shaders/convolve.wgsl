// KDA's short convolutions and their SiLU, with a thread for each of [3, rows, channels].

struct Args { count: u32, channels: u32, taps: u32, dim: u32 }

var<immediate> args: Args;
@group(0) @binding(6) var<storage, read> query_weights: array<f32>;
@group(0) @binding(7) var<storage, read> key_weights: array<f32>;
@group(0) @binding(8) var<storage, read> value_weights: array<f32>;
@group(0) @binding(9) var<storage, read_write> queries: array<f32>;
// [rows, heads, 3, dim], with the keys second and the values third.
@group(0) @binding(10) var<storage, read_write> updates: array<f32>;

fn weight(part: u32, at: u32) -> f32 {
    switch part {
        case 0u: { return query_weights[at]; }
        case 1u: { return key_weights[at]; }
        default: { return value_weights[at]; }
    }
}

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if flat(id) >= args.count {
        return;
    }
    let part = flat(id) / (args.count / 3u);
    let at = flat(id) % (args.count / 3u);
    let kept = (args.taps - 1u) * args.channels;
    var sum = 0.0;
    for (var tap = 0u; tap < args.taps; tap++) {
        let value = bitcast<f32>(input_bits(part, at + tap * args.channels, kept, 0u));
        sum = fma(weight(part, at % args.channels * args.taps + tap), value, sum);
    }
    let result = sum * sigmoid(sum);
    if part == 0u {
        queries[at] = result;
    } else {
        updates[(at / args.dim * 3u + part) * args.dim + at % args.dim] = result;
    }
}
