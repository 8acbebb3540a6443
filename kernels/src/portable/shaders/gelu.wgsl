struct Args { count: u32, is_exact: u32 }

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read_write> x: array<f32>;

fn gelu_tanh(z: f32) -> f32 {
    return 0.5 * z * (1.0 + hyperbolic_tangent(0.7978846f * (z + 0.044715f * z * z * z)));
}

fn gelu_exact(z: f32) -> f32 {
    let size = bitcast<f32>(bitcast<u32>(z) & ~SIGN);
    let t = divide(1.0, 1.0 + 0.2316419f * size);
    let series = t * (0.31938154f + t * (-0.35656378f + t * (1.7814779f + t * (-1.8212559f + t * 1.3302745f))));
    let tail = 0.3989423f * exponential(-0.5 * z * z) * series;
    return z * select(1.0 - tail, tail, z < 0.0);
}

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let at = flat(id);
    if at < args.count {
        if args.is_exact != 0u {
            x[at] = gelu_exact(x[at]);
        } else {
            x[at] = gelu_tanh(x[at]);
        }
    }
}
