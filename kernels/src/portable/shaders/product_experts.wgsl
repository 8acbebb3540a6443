// MXFP4 products of one shape and one token each, whose weights lie in up to 16 buffers. A group has 64 rows of a job,
// and a thread eight lanes of one. They load the next stage, of 8 steps of 32 columns, while they multiply this one.

struct Args { rows: u32, cols: u32, first_job: u32 }

// Buffers by number, and places in them in bytes.
struct Job { values: u32, values_at: u32, scales: u32, scales_at: u32, x_row: u32, out_row: u32 }

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read> source_0: array<vec2u>;
@group(0) @binding(1) var<storage, read> source_1: array<vec2u>;
@group(0) @binding(2) var<storage, read> source_2: array<vec2u>;
@group(0) @binding(3) var<storage, read> source_3: array<vec2u>;
@group(0) @binding(4) var<storage, read> source_4: array<vec2u>;
@group(0) @binding(5) var<storage, read> source_5: array<vec2u>;
@group(0) @binding(6) var<storage, read> source_6: array<vec2u>;
@group(0) @binding(7) var<storage, read> source_7: array<vec2u>;
@group(0) @binding(8) var<storage, read> source_8: array<vec2u>;
@group(0) @binding(9) var<storage, read> source_9: array<vec2u>;
@group(0) @binding(10) var<storage, read> source_10: array<vec2u>;
@group(0) @binding(11) var<storage, read> source_11: array<vec2u>;
@group(0) @binding(12) var<storage, read> source_12: array<vec2u>;
@group(0) @binding(13) var<storage, read> source_13: array<vec2u>;
@group(0) @binding(14) var<storage, read> source_14: array<vec2u>;
@group(0) @binding(15) var<storage, read> source_15: array<vec2u>;
@group(0) @binding(16) var<storage, read_write> out: array<f32>;
@group(0) @binding(17) var<storage, read> x: array<vec4f>;
@group(0) @binding(18) var<storage, read> jobs: array<Job>;

struct Lanes { first: vec4f, last: vec4f }

// Keeps the rows out of each other's banks.
const PITCH = 18u;

// [64, 8, 2]: for each row and step, each of its threads' two words.
var<workgroup> codes: array<vec2u, 64u * PITCH>;
var<workgroup> token: array<vec4f, 64>;
// The codes' values. Looking one up takes half the instructions of working it out.
var<workgroup> table: array<f32, 16>;
// Of each row's second thread.
var<workgroup> sums: array<Lanes, 64>;

// A thread's part of a stage: one step of four rows, its own row's scales, and four values of the token.
struct Stage { early: array<vec2u, 4>, late: array<vec2u, 4>, scales: vec2u, values: vec4f }

fn loaded(buffer: u32, at: vec4u) -> array<vec2u, 4> {
    switch buffer {
        case 0u: { return array(source_0[at.x], source_0[at.y], source_0[at.z], source_0[at.w]); }
        case 1u: { return array(source_1[at.x], source_1[at.y], source_1[at.z], source_1[at.w]); }
        case 2u: { return array(source_2[at.x], source_2[at.y], source_2[at.z], source_2[at.w]); }
        case 3u: { return array(source_3[at.x], source_3[at.y], source_3[at.z], source_3[at.w]); }
        case 4u: { return array(source_4[at.x], source_4[at.y], source_4[at.z], source_4[at.w]); }
        case 5u: { return array(source_5[at.x], source_5[at.y], source_5[at.z], source_5[at.w]); }
        case 6u: { return array(source_6[at.x], source_6[at.y], source_6[at.z], source_6[at.w]); }
        case 7u: { return array(source_7[at.x], source_7[at.y], source_7[at.z], source_7[at.w]); }
        case 8u: { return array(source_8[at.x], source_8[at.y], source_8[at.z], source_8[at.w]); }
        case 9u: { return array(source_9[at.x], source_9[at.y], source_9[at.z], source_9[at.w]); }
        case 10u: { return array(source_10[at.x], source_10[at.y], source_10[at.z], source_10[at.w]); }
        case 11u: { return array(source_11[at.x], source_11[at.y], source_11[at.z], source_11[at.w]); }
        case 12u: { return array(source_12[at.x], source_12[at.y], source_12[at.z], source_12[at.w]); }
        case 13u: { return array(source_13[at.x], source_13[at.y], source_13[at.z], source_13[at.w]); }
        case 14u: { return array(source_14[at.x], source_14[at.y], source_14[at.z], source_14[at.w]); }
        default: { return array(source_15[at.x], source_15[at.y], source_15[at.z], source_15[at.w]); }
    }
}

// `starts` and `own_start` are of rows, in steps.
fn fetched(job: Job, starts: vec4u, own_start: u32, first: u32, thread: u32) -> Stage {
    let steps = args.cols / 32u;
    let at = vec4u(job.values_at / 8u) + vec4u(2u) * (starts + vec4u(min(first + thread % 8u, steps - 1u)));
    let scales_at = job.scales_at + own_start + min(first, steps - 1u);
    let values = x[job.x_row * 8u * steps + min(8u * first + thread % 64u, 8u * steps - 1u)];
    let scales = loaded(job.scales, vec4u(scales_at / 8u))[0];
    return Stage(loaded(job.values, at), loaded(job.values, at + vec4u(1u)), scales, values);
}

fn keep(at: u32, early: vec2u, late: vec2u) {
    codes[at] = vec2u(early.x, late.x);
    codes[at + 1u] = vec2u(early.y, late.y);
}

fn place(step: u32, thread: u32) -> u32 {
    return thread / 2u * PITCH + 2u * step + thread % 2u;
}

fn weights(word: u32, factor: f32) -> vec4f {
    let at = vec4u(word, word >> 4u, word >> 8u, word >> 12u) & vec4u(15u);
    return vec4f(table[at.x], table[at.y], table[at.z], table[at.w]) * vec4f(factor);
}

fn advanced(chains: Lanes, step: u32, thread: u32, factor: f32) -> Lanes {
    let words = codes[place(step, thread)];
    let at = 8u * step + 2u * (thread % 2u);
    let first = fma(weights(words.x, factor), token[at], chains.first);
    let last = fma(weights(words.x >> 16u, factor), token[at + 1u], chains.last);
    return Lanes(
        fma(weights(words.y, factor), token[at + 4u], first),
        fma(weights(words.y >> 16u, factor), token[at + 5u], last),
    );
}

// Whether all are from 64 to 191, as any trained weights' are.
fn are_moderate(scales: vec2u) -> bool {
    return ((scales.x ^ (scales.x << 1u)) & (scales.y ^ (scales.y << 1u)) & 0x80808080u) == 0x80808080u;
}

fn through_four(chains: Lanes, first: u32, thread: u32, scales: u32) -> Lanes {
    let factors = bitcast<vec4f>(vec4u(scales << 23u, scales << 15u, scales << 7u, scales >> 1u) & vec4u(INFINITE));
    let halfway = advanced(advanced(chains, first, thread, factors.x), first + 1u, thread, factors.y);
    return advanced(advanced(halfway, first + 2u, thread, factors.z), first + 3u, thread, factors.w);
}

// Scale 0's codes as scale 1's: those from 2 up are halved, and the others would be flushed.
fn halved(word: u32) -> u32 {
    let large = word & 0x44444444u;
    return (word & 0x88888888u) | ((word & ((large >> 2u) * 7u)) - (large >> 1u));
}

// For a step whose scale may be any, and lie anywhere in its word.
fn advanced_slowly(chains: Lanes, step: u32, thread: u32, buffer: u32, scale_at: u32) -> Lanes {
    let scale = (loaded(buffer, vec4u(scale_at / 8u))[0][scale_at % 8u / 4u] >> (scale_at % 4u * 8u)) & 255u;
    if scale == 0u {
        let words = codes[place(step, thread)];
        codes[place(step, thread)] = vec2u(halved(words.x), halved(words.y));
    }
    return advanced(chains, step, thread, mxfp4_factor(scale));
}

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = jobs[args.first_job + group.y];
    let row = 64u * group.x + thread / 2u;
    let steps = args.cols / 32u;
    // Rows and steps past the end repeat the last.
    let own_start = min(row, args.rows - 1u) * steps;
    let starts = min(vec4u(64u * group.x + thread / 8u) + vec4u(0u, 16u, 32u, 48u), vec4u(args.rows - 1u)) * vec4u(steps);
    let are_stages_whole = (job.scales_at | steps) % 8u == 0u;
    if thread < 16u {
        table[thread] = mxfp4_codes(thread).x;
    }
    var chains = Lanes(vec4f(0.0), vec4f(0.0));
    var stage = fetched(job, starts, own_start, 0u, thread);
    for (var first = 0u; first < steps; first += 8u) {
        let at = thread / 8u * PITCH + thread % 8u * 2u;
        keep(at, stage.early[0], stage.late[0]);
        keep(at + 16u * PITCH, stage.early[1], stage.late[1]);
        keep(at + 32u * PITCH, stage.early[2], stage.late[2]);
        keep(at + 48u * PITCH, stage.early[3], stage.late[3]);
        if thread < 64u {
            token[thread] = stage.values;
        }
        workgroupBarrier();
        let scales = stage.scales;
        stage = fetched(job, starts, own_start, first + 8u, thread);
        if are_stages_whole && are_moderate(scales) {
            chains = through_four(through_four(chains, 0u, thread, scales.x), 4u, thread, scales.y);
        } else {
            for (var step = 0u; step < min(8u, steps - first); step++) {
                chains = advanced_slowly(chains, step, thread, job.scales, job.scales_at + own_start + first + step);
            }
        }
        workgroupBarrier();
    }
    if thread % 2u == 1u {
        sums[thread / 2u] = chains;
    }
    workgroupBarrier();
    if thread % 2u == 0u && row < args.rows {
        let theirs = sums[thread / 2u];
        out[job.out_row * args.rows + row] = add_quads(chains.first, chains.last, theirs.first, theirs.last);
    }
}
