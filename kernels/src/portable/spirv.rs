//! A kernel as SPIR-V, edited so that a driver neither fuses nor reorders its arithmetic.

use naga::back::spv;

use super::kernels::Translated;

const HEADER_WORDS: usize = 5;

const EXTENSION: u32 = 10;
const EXT_INST_IMPORT: u32 = 11;
pub const EXT_INST: u32 = 12;
const ENTRY_POINT: u32 = 15;
const EXECUTION_MODE: u32 = 16;
const CAPABILITY: u32 = 17;
pub const DECORATE: u32 = 71;
const MEMBER_DECORATE: u32 = 72;
const FMA_KHR: u32 = 4427;
/// Negation, addition, subtraction, multiplication, and that of a vector by a scalar.
const ARITHMETIC: [u32; 5] = [127, 129, 131, 133, 142];

pub const GLSL_FMA: u32 = 50;
pub const NO_CONTRACTION: u32 = 42;
const FMA_CAPABILITY: u32 = 6030;
/// Each a capability and its execution mode.
const FLUSH_TO_ZERO: [u32; 2] = [4465, 4460];
const PRESERVE_SPECIALS: [u32; 2] = [4466, 4461];

/// What a device offers. The rounding mode is never asked for: NVIDIA then keeps subnormals in sums, yet not in FMAs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Controls {
    /// NaN, infinity and −0.
    pub preserves_specials: bool,
    pub flushes: bool,
    pub promises_fma: bool,
}

fn instruction(opcode: u32, operands: &[u32]) -> Vec<u32> {
    [&[(operands.len() as u32 + 1) << 16 | opcode], operands].concat()
}

fn extension(name: &str) -> Vec<u32> {
    let mut words = vec![0; name.len() / 4 + 1];
    bytemuck::cast_slice_mut(&mut words)[..name.len()].copy_from_slice(name.as_bytes());
    instruction(EXTENSION, &words)
}

/// A module's header, and each of its instructions.
pub fn instructions(words: &[u32]) -> (&[u32], Vec<Vec<u32>>) {
    let (header, mut rest) = words.split_at(HEADER_WORDS);
    let mut all = Vec::new();
    while let Some(first) = rest.first() {
        all.push(rest.split_off(..(first >> 16) as usize).expect("a whole instruction").to_vec());
    }
    (header, all)
}

pub fn write(kernel: &Translated, controls: Controls) -> Vec<u32> {
    let options = spv::Options {
        lang_version: (1, 3),
        flags: spv::WriterFlags::empty(),
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        force_loop_bounding: false,
        emit_int_div_checks: false,
        ..Default::default()
    };
    let words = spv::write_vec(&kernel.module, &kernel.info, &options, None).expect("a valid kernel");
    let (header, mut all) = instructions(&words);

    let opcode = |words: &[u32]| words[0] & 0xffff;
    let mut exact = Vec::new();
    for words in &mut all {
        let is_fma = opcode(words) == EXT_INST && words[4] == GLSL_FMA;
        if is_fma || ARITHMETIC.contains(&opcode(words)) {
            exact.push(instruction(DECORATE, &[words[2], NO_CONTRACTION]));
        }
        if is_fma && controls.promises_fma {
            *words = instruction(FMA_KHR, &[&words[1..3], &words[5..]].concat());
        }
    }
    let entry = all.iter().find(|words| opcode(words) == ENTRY_POINT).expect("an entry point")[2];
    let mut insert = |before: &[u32], new: Vec<u32>| {
        let at = all.iter().position(|words| before.contains(&opcode(words))).expect("naga writes each section");
        all.insert(at, new);
    };
    for decoration in exact {
        insert(&[DECORATE, MEMBER_DECORATE], decoration);
    }
    insert(&[EXT_INST_IMPORT], extension("SPV_KHR_float_controls"));
    if controls.promises_fma {
        insert(&[CAPABILITY], instruction(CAPABILITY, &[FMA_CAPABILITY]));
        insert(&[EXT_INST_IMPORT], extension("SPV_KHR_fma"));
    }
    for (is_offered, [capability, mode]) in
        [(controls.flushes, FLUSH_TO_ZERO), (controls.preserves_specials, PRESERVE_SPECIALS)]
    {
        if is_offered {
            insert(&[CAPABILITY], instruction(CAPABILITY, &[capability]));
            insert(&[EXECUTION_MODE], instruction(EXECUTION_MODE, &[entry, mode, 32]));
        }
    }
    [header, &all.concat()].concat()
}
