// For the self-check: eight results of every three inputs.

struct Args { count: u32 }

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read_write> out: array<vec4f>;
@group(0) @binding(1) var<storage, read> inputs: array<f32>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let at = flat(id);
    if at < args.count {
        let a = inputs[3u * at];
        let b = inputs[3u * at + 1u];
        let c = inputs[3u * at + 2u];
        out[2u * at] = vec4f(fma(a, b, c), a * b + c, (a + b) - b, exponential(a));
        out[2u * at + 1u] = vec4f(hyperbolic_tangent(a), sigmoid(a), divide(a, b), root(a));
    }
}
