// Exponentiates each query's scores, and merges the page into its mass: the maximum, the sum, and the factors for what
// was summed before and for this page.

struct Args { count: u32, page: Page, scale: f32 }

var<immediate> args: Args;
@group(0) @binding(1) var<storage, read_write> masses: array<vec4f>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let query = piece_of(group);
    if query >= args.count || depth_of(query) == 0u {
        return;
    }
    let block = exponentiate(query * PAGE_ROWS, depth_of(query), args.scale, thread);
    if thread == 0u {
        let mass = select(masses[query], vec4f(LOWEST, 0.0, 0.0, 0.0), args.page.first == 0u);
        let largest = larger(mass.x, block.x);
        let before = exponential(mass.x - largest);
        let own = exponential(block.x - largest);
        masses[query] = vec4f(largest, fma(own, block.y, before * mass.y), before, own);
    }
}
