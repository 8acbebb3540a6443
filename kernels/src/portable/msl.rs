//! A kernel as MSL, edited for exact arithmetic and for what wgpu binds when it passes a shader through.

use naga::back::msl;

use super::kernels::Translated;

pub const ENTRY_POINT: &str = "main_";

/// wgpu leaves fast math on, and even the safe mode contracts.
const PRAGMAS: &str = "#pragma METAL fp math_mode(safe)\n#pragma METAL fp contract(off)\n";
/// Only `arrayLength` and bounds checks read the sizes, and there are neither.
const SIZES: &str = "constant _mslBufferSizes& _buffer_sizes";

pub fn write(kernel: &Translated) -> String {
    // wgpu's own slots: the arguments, and then the bindings in order.
    let bindings = kernel.bindings();
    let slot = |(binding, &mutable): (u32, &bool)| {
        let target = msl::BindTarget { buffer: Some(binding as u8 + 1), mutable, ..Default::default() };
        (naga::ResourceBinding { group: 0, binding }, target)
    };
    let resources = msl::EntryPointResources {
        resources: (0..).zip(&bindings).map(slot).collect(),
        immediates_buffer: Some(0),
        sizes_buffer: Some(bindings.len() as u8 + 1),
    };
    let options = msl::Options {
        lang_version: (3, 1),
        per_entry_point_map: [("main".into(), resources)].into(),
        fake_missing_bindings: false,
        zero_initialize_workgroup_memory: false,
        force_loop_bounding: false,
        emit_int_div_checks: false,
        ..Default::default()
    };
    let (text, _) =
        msl::write_string(&kernel.module, &kernel.info, &options, &Default::default()).expect("a valid kernel");

    let start = format!("kernel void {ENTRY_POINT}(\n");
    let (helpers, rest) = text.split_once(&start).expect("the entry point");
    let (helpers, attributes) = helpers.rsplit_once('\n').expect("a line of its own");
    let (parameters, body) = rest.split_once(") {\n").expect("the entry point's body");
    let parameters = parameters.lines().map(|line| line.trim_start_matches([',', ' ']));
    // wgpu binds no table of sizes, and sets no lengths for threadgroup parameters.
    let (shared, bound): (Vec<_>, Vec<_>) = parameters
        .filter(|parameter| !parameter.starts_with(SIZES))
        .partition(|parameter| parameter.starts_with("threadgroup "));
    let shared = String::from_iter(shared.iter().map(|parameter| format!("    {};\n", parameter.replacen('&', "", 1))));
    let sizes = "constant _mslBufferSizes _buffer_sizes = {};";
    format!("{PRAGMAS}{helpers}\n{sizes}\n{attributes}{start}  {}\n) {{\n{shared}{body}", bound.join("\n, "))
}
