// KDA's short convolution and its SiLU. In `out`, a head's values start at `out_at` of every `out_stride`.

struct Args { count: u32, channels: u32, taps: u32, dim: u32, out_at: u32, out_stride: u32 }

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read_write> out: array<f32>;
@group(0) @binding(1) var<storage, read> weights: array<f32>;
@group(0) @binding(2) var<storage, read> history: array<f32>;
@group(0) @binding(3) var<storage, read> rows: array<f32>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let at = flat(id);
    if at >= args.count {
        return;
    }
    let kept = (args.taps - 1u) * args.channels;
    var sum = 0.0;
    for (var tap = 0u; tap < args.taps; tap++) {
        let place = at + tap * args.channels;
        var value: f32;
        if place < kept {
            value = history[place];
        } else {
            value = rows[place - kept];
        }
        sum = fma(weights[at % args.channels * args.taps + tap], value, sum);
    }
    out[at / args.dim * args.out_stride + args.out_at + at % args.dim] = sum * sigmoid(sum);
}
