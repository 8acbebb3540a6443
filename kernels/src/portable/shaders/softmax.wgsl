struct Args { count: u32, width: u32 }

var<immediate> args: Args;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    if piece_of(group) >= args.count {
        return;
    }
    let start = piece_of(group) * args.width;
    let mass = exponentiate(start, args.width, 1.0, thread);
    for (var at = thread; thread < 16u && at < args.width; at += 16u) {
        scores[start + at] = divide(scores[start + at], mass.y);
    }
}
