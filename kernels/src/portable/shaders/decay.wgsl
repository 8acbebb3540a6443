// Updates are [rows, heads, 3, dim]: the decay, the key and the correction.

struct Args { count: u32, channels: u32, dim: u32, least: f32 }

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read_write> updates: array<f32>;
@group(0) @binding(1) var<storage, read> raw: array<f32>;
@group(0) @binding(2) var<storage, read> bias: array<f32>;
@group(0) @binding(3) var<storage, read> log_rates: array<f32>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let at = flat(id);
    if at < args.count {
        let channel = at % args.channels;
        let rate = exponential(log_rates[channel / args.dim]);
        let decay = exponential(args.least * sigmoid(rate * (raw[at] + bias[channel])));
        updates[at / args.dim * 3u * args.dim + at % args.dim] = decay;
    }
}
