// The twin of `Mass::exponentiate`.

@group(0) @binding(0) var<storage, read_write> scores: array<f32>;

// Gives the maximum and the sum. All 64 threads must call it, and then the first 16 have written every 16th score each.
fn exponentiate(start: u32, count: u32, scale: f32, thread: u32) -> vec2f {
    var largest = LOWEST;
    for (var at = thread; thread < 16u && at < count; at += 16u) {
        largest = larger(largest, scores[start + at] * scale);
    }
    largest = largest_lane(largest, thread);
    var sum = 0.0;
    for (var at = thread; thread < 16u && at < count; at += 16u) {
        let share = exponential(scores[start + at] * scale - largest);
        scores[start + at] = share;
        sum += share;
    }
    return vec2f(largest, add_lanes(sum, thread, 0u));
}
