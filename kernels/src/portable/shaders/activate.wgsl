struct Args { count: u32, is_situ: u32, gate_cap: f32, up_cap: f32 }

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read_write> gates: array<f32>;
@group(0) @binding(1) var<storage, read> ups: array<f32>;

fn capped(x: f32, cap: f32) -> f32 {
    return cap * hyperbolic_tangent(divide(x, cap));
}

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let at = flat(id);
    if at >= args.count {
        return;
    }
    let gate = gates[at];
    if args.is_situ != 0u {
        gates[at] = capped(gate, args.gate_cap) * sigmoid(gate) * capped(ups[at], args.up_cap);
    } else {
        gates[at] = gate * sigmoid(gate) * ups[at];
    }
}
