// Copies the start of some rows of a page. The list has each one's position, and then its row in `out`.

struct Args { count: u32, width: u32, page_width: u32, first: u32 }

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read_write> out: array<u32>;
@group(0) @binding(1) var<storage, read> page: array<u32>;
@group(0) @binding(2) var<storage, read> picks: array<u32>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let at = flat(id);
    if at < args.count {
        let pick = 2u * (args.first + at / args.width);
        let col = at % args.width;
        out[picks[pick + 1u] * args.width + col] = page[picks[pick] % PAGE_ROWS * args.page_width + col];
    }
}
