// MXFP4's codes and scales.

// Four codes, from the lowest bits up, without their scale.
fn mxfp4_codes(word: u32) -> vec4f {
    let codes = vec4u(word, word >> 4u, word >> 8u, word >> 12u);
    let small = (codes & vec4u(1u)) * vec4u(0x3f000000u);
    let large = ((codes & vec4u(7u)) << vec4u(22u)) + vec4u(0x3f000000u);
    let magnitudes = select(large, small, (codes & vec4u(6u)) == vec4u(0u));
    return bitcast<vec4f>(magnitudes | ((codes & vec4u(8u)) << vec4u(28u)));
}

// Scale 255 is NaN. Scale 0 is itself subnormal, but its larger weights are not: halve the codes, and this is scale 1's.
fn mxfp4_factor(scale: u32) -> f32 {
    return bitcast<f32>((max(scale, 1u) << 23u) | u32(scale == 255u));
}
