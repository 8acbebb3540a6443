struct Args { count: u32, factor: f32 }

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read_write> total: array<f32>;
@group(0) @binding(1) var<storage, read> x: array<f32>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let at = flat(id);
    if at < args.count {
        total[at] = fma(args.factor, x[at], total[at]);
    }
}
