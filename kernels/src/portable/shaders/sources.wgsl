// Up to eight of a mixture's sources.

@group(0) @binding(0) var<storage, read> source_0: array<f32>;
@group(0) @binding(1) var<storage, read> source_1: array<f32>;
@group(0) @binding(2) var<storage, read> source_2: array<f32>;
@group(0) @binding(3) var<storage, read> source_3: array<f32>;
@group(0) @binding(4) var<storage, read> source_4: array<f32>;
@group(0) @binding(5) var<storage, read> source_5: array<f32>;
@group(0) @binding(6) var<storage, read> source_6: array<f32>;
@group(0) @binding(7) var<storage, read> source_7: array<f32>;

fn source(index: u32, at: u32) -> f32 {
    switch index {
        case 0u: { return source_0[at]; }
        case 1u: { return source_1[at]; }
        case 2u: { return source_2[at]; }
        case 3u: { return source_3[at]; }
        case 4u: { return source_4[at]; }
        case 5u: { return source_5[at]; }
        case 6u: { return source_6[at]; }
        default: { return source_7[at]; }
    }
}
