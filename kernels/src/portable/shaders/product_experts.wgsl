// MXFP4 products of one shape and one token each, whose weights lie in up to 16 buffers. A group has 64 rows of a job,
// and a thread all the lanes of one row.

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

// Of 32 columns, which the group loads together while it multiplies the last.
const STEPS = 8u;
// Keeps the rows out of each other's banks.
const PITCH = STEPS + 1u;

var<workgroup> codes: array<vec4u, 64u * PITCH>;
var<workgroup> token: array<vec4f, 8u * STEPS>;
// The codes' values, and their halves for scale 0. Looking one up takes half the instructions of working it out.
var<workgroup> table: array<f32, 32>;

fn two_words(buffer: u32, first: u32, second: u32) -> vec4u {
    switch buffer {
        case 0u: { return vec4u(source_0[first], source_0[second]); }
        case 1u: { return vec4u(source_1[first], source_1[second]); }
        case 2u: { return vec4u(source_2[first], source_2[second]); }
        case 3u: { return vec4u(source_3[first], source_3[second]); }
        case 4u: { return vec4u(source_4[first], source_4[second]); }
        case 5u: { return vec4u(source_5[first], source_5[second]); }
        case 6u: { return vec4u(source_6[first], source_6[second]); }
        case 7u: { return vec4u(source_7[first], source_7[second]); }
        case 8u: { return vec4u(source_8[first], source_8[second]); }
        case 9u: { return vec4u(source_9[first], source_9[second]); }
        case 10u: { return vec4u(source_10[first], source_10[second]); }
        case 11u: { return vec4u(source_11[first], source_11[second]); }
        case 12u: { return vec4u(source_12[first], source_12[second]); }
        case 13u: { return vec4u(source_13[first], source_13[second]); }
        case 14u: { return vec4u(source_14[first], source_14[second]); }
        default: { return vec4u(source_15[first], source_15[second]); }
    }
}

// What a thread loads: steps of any rows, its own row's scales, and four of the token's values.
struct Stage {
    codes: array<vec4u, STEPS>,
    scales: vec4u,
    token: vec4f,
}

fn scales_start(job: Job, row: u32) -> u32 {
    return job.scales_at + min(row, args.rows - 1u) * (args.cols / 32u);
}

// Rows and steps past the end repeat the last.
fn fetch(job: Job, first_row: u32, first: u32, thread: u32) -> Stage {
    let last = args.cols / 32u - 1u;
    var stage: Stage;
    for (var part = 0u; part < STEPS; part++) {
        let row = min(first_row + part * (64u / STEPS) + thread / STEPS, args.rows - 1u);
        let at = job.values_at / 8u + row * (args.cols / 16u) + 2u * min(first + thread % STEPS, last);
        stage.codes[part] = two_words(job.values, at, at + 1u);
    }
    let scales = scales_start(job, first_row + thread);
    stage.scales = two_words(job.scales, (scales + first) / 8u, (scales + min(first + STEPS - 1u, last)) / 8u);
    stage.token = x[job.x_row * (args.cols / 4u) + min(8u * first + thread, 8u * last + 7u)];
    return stage;
}

fn weights(word: u32, scale: u32) -> vec4f {
    let at = (vec4u(word, word >> 4u, word >> 8u, word >> 12u) & vec4u(15u)) | vec4u(select(0u, 16u, scale == 0u));
    return vec4f(table[at.x], table[at.y], table[at.z], table[at.w]) * vec4f(mxfp4_factor(scale));
}

// By 16 columns, whose token is at `at`.
fn advanced(chains: Square, early: u32, late: u32, scale: u32, at: u32) -> Square {
    return Square(
        fma(weights(early, scale), token[at], chains.a),
        fma(weights(early >> 16u, scale), token[at + 1u], chains.b),
        fma(weights(late, scale), token[at + 2u], chains.c),
        fma(weights(late >> 16u, scale), token[at + 3u], chains.d),
    );
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = jobs[args.first_job + group.y];
    let first_row = 64u * group.x;
    let steps = args.cols / 32u;
    if thread < 32u {
        table[thread] = mxfp4_codes(thread).x * select(1.0, 0.5, thread >= 16u);
    }
    var chains = Square();
    var stage = fetch(job, first_row, 0u, thread);
    for (var first = 0u; first < steps; first += STEPS) {
        for (var part = 0u; part < STEPS; part++) {
            codes[(part * (64u / STEPS) + thread / STEPS) * PITCH + thread % STEPS] = stage.codes[part];
        }
        if thread < 8u * STEPS {
            token[thread] = stage.token;
        }
        let scales = stage.scales;
        let lead = (scales_start(job, first_row + thread) + first) % 8u;
        workgroupBarrier();
        if first + STEPS < steps {
            stage = fetch(job, first_row, first + STEPS, thread);
        }
        for (var step = 0u; step < min(STEPS, steps - first); step++) {
            let words = codes[thread * PITCH + step];
            let scale = (scales[(lead + step) / 4u] >> ((lead + step) % 4u * 8u)) & 255u;
            chains = advanced(chains, words.x, words.y, scale, 8u * step);
            chains = advanced(chains, words.z, words.w, scale, 8u * step + 4u);
        }
        workgroupBarrier();
    }
    if first_row + thread < args.rows {
        out[job.out_row * args.rows + first_row + thread] = add_quads(chains.a, chains.b, chains.c, chains.d);
    }
}
