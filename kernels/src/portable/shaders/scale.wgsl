struct Args { count: u32, factor: f32 }

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read_write> x: array<f32>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if flat(id) < args.count {
        x[flat(id)] *= args.factor;
    }
}
