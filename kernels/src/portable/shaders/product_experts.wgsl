// MXFP4 products of one shape and one token each, whose weights lie in up to 16 buffers. A group has 64 rows of a job,
// and a thread four lanes of one. They load the next 128 columns together while they multiply these.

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

// [64, 4]: each row's steps of 32 columns, with a word for each of its threads. A fifth keeps the rows out of each
// other's banks.
var<workgroup> codes: array<vec4u, 320>;
var<workgroup> factors: array<f32, 256>;
var<workgroup> token: array<vec4f, 32>;
// The codes' values. Looking one up takes half the instructions of working it out.
var<workgroup> table: array<f32, 16>;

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

// Scale 0's codes as scale 1's: those from 2 up are halved, and the others would be flushed.
fn halved(word: u32) -> u32 {
    let large = word & 0x44444444u;
    return (word & 0x88888888u) | ((word & ((large >> 2u) * 7u)) - (large >> 1u));
}

fn by_thread(words: vec4u, scale: u32) -> vec4u {
    var own = words;
    if scale == 0u {
        own = vec4u(halved(words.x), halved(words.y), halved(words.z), halved(words.w));
    }
    let early = vec4u(own.x, own.x >> 16u, own.y, own.y >> 16u) & vec4u(0xffffu);
    return early | (vec4u(own.z << 16u, own.z, own.w << 16u, own.w) & vec4u(0xffff0000u));
}

fn weights(word: u32, factor: f32) -> vec4f {
    let at = vec4u(word, word >> 4u, word >> 8u, word >> 12u) & vec4u(15u);
    return vec4f(table[at.x], table[at.y], table[at.z], table[at.w]) * vec4f(factor);
}

fn advanced(chains: vec4f, step: u32, thread: u32) -> vec4f {
    let quad = thread % 4u;
    let word = codes[thread / 4u * 5u + step][quad];
    let factor = factors[thread - quad + step];
    let halfway = fma(weights(word, factor), token[8u * step + quad], chains);
    return fma(weights(word >> 16u, factor), token[8u * step + quad + 4u], halfway);
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = jobs[args.first_job + group.y];
    let row = 64u * group.x + thread / 4u;
    let steps = args.cols / 32u;
    // Rows and steps past the end repeat the last.
    let row_start = min(row, args.rows - 1u) * steps;
    let token_start = job.x_row * 8u * steps;
    if thread < 16u {
        table[thread] = mxfp4_codes(thread).x;
    }
    var chains = vec4f(0.0);
    for (var first = 0u; first < steps + 4u; first += 4u) {
        let step = row_start + min(first + thread % 4u, steps - 1u);
        let scale_at = job.scales_at + step;
        let words = two_words(job.values, job.values_at / 8u + 2u * step, job.values_at / 8u + 2u * step + 1u);
        let scale_words = two_words(job.scales, scale_at / 8u, scale_at / 8u);
        let values = x[token_start + min(8u * first + thread % 32u, 8u * steps - 1u)];
        if first > steps {
            for (var step = 0u; step < steps % 4u; step++) {
                chains = advanced(chains, step, thread);
            }
        } else if first > 0u {
            chains = advanced(advanced(advanced(advanced(chains, 0u, thread), 1u, thread), 2u, thread), 3u, thread);
        }
        workgroupBarrier();
        let scale = (select(scale_words.x, scale_words.y, scale_at % 8u >= 4u) >> (scale_at % 4u * 8u)) & 255u;
        codes[thread / 4u * 5u + thread % 4u] = by_thread(words, scale);
        factors[thread] = mxfp4_factor(scale);
        if thread < 32u {
            token[thread] = values;
        }
        workgroupBarrier();
    }
    codes[thread] = bitcast<vec4u>(chains);
    workgroupBarrier();
    if thread % 4u == 0u && row < args.rows {
        let second = bitcast<vec4f>(codes[thread + 1u]);
        let third = bitcast<vec4f>(codes[thread + 2u]);
        out[job.out_row * args.rows + row] = add_quads(chains, second, third, bitcast<vec4f>(codes[thread + 3u]));
    }
}
