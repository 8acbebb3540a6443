// At K3's size a group has a head, and each thread keeps its column of the memory to itself.

// A row's decays, key and query.
var<workgroup> vectors: array<vec4f, 96>;

// Four of those values, for each of the first 96 threads.
fn fetch(place: u32, thread: u32) -> vec4f {
    if thread < 64u {
        let at = 384u * place + 4u * thread;
        return vec4f(updates[at], updates[at + 1u], updates[at + 2u], updates[at + 3u]);
    }
    let at = 128u * place + thread % 32u * 4u;
    return vec4f(queries[at], queries[at + 1u], queries[at + 2u], queries[at + 3u]);
}

fn chained(sum: f32, a: vec4f, b: vec4f) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = piece_of(group);
    let heads = args.count / 128u;
    if head >= heads {
        return;
    }
    var column: array<vec4f, 32>;
    for (var four = 0u; four < 32u; four++) {
        let at = (128u * head + 4u * four) * 128u + thread;
        column[four] = vec4f(memory[at], memory[at + 128u], memory[at + 256u], memory[at + 384u]);
    }
    var next = fetch(args.first_row * heads + head, thread);
    for (var row = args.first_row; row < args.end_row; row++) {
        let place = row * heads + head;
        if thread < 96u {
            vectors[thread] = next;
        }
        workgroupBarrier();
        next = fetch(min(row + 1u, args.end_row - 1u) * heads + head, thread);
        let value = updates[384u * place + 256u + thread];
        let strength = strengths[place];
        var recalled = 0.0;
        for (var four = 0u; four < 32u; four++) {
            column[four] *= vectors[four];
            recalled = chained(recalled, vectors[32u + four], column[four]);
        }
        let correction = sigmoid(strength) * (value - recalled);
        updates[384u * place + 256u + thread] = correction;
        var sum = 0.0;
        for (var four = 0u; four < 32u; four++) {
            column[four] = fma(vectors[32u + four], vec4f(correction), column[four]);
            sum = chained(sum, vectors[64u + four], column[four]);
        }
        out[128u * place + thread] = sum;
        workgroupBarrier();
    }
    for (var four = 0u; four < 32u; four++) {
        let at = (128u * head + 4u * four) * 128u + thread;
        memory[at] = column[four].x;
        memory[at + 128u] = column[four].y;
        memory[at + 256u] = column[four].z;
        memory[at + 384u] = column[four].w;
    }
}
