// Ends every compute pass, so that one that never ran is missed.

struct Args { step: u32 }

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read_write> passes: array<u32>;

@compute @workgroup_size(1)
fn main() {
    passes[0] += args.step;
}
