//! The kernels' sources, and making pipelines of them.

use std::borrow::Cow;

use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};

use super::native::Native;
use crate::Format;
use crate::matrix::FORMATS;

macro_rules! source {
    ($($file:literal)+) => {
        concat!(include_str!("shaders/math.wgsl"), $(include_str!(concat!("shaders/", $file, ".wgsl"))),+)
    };
}

macro_rules! kernels {
    ($($name:ident: $($file:literal)+,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Kernel {
            /// For so many tokens at a time.
            Few(Format, usize),
            Many(Format),
            $($name,)+
        }

        impl Kernel {
            pub fn all() -> impl Iterator<Item = Self> {
                let products = FORMATS.map(|format| [Self::Few(format, 1), Self::Few(format, 4), Self::Many(format)]);
                [$(Self::$name),+].into_iter().chain(products.into_iter().flatten())
            }

            fn source(self) -> String {
                let product = |format: Format, tokens: usize, source: &str| {
                    format!("const FORMAT = {}u;\nconst TOKENS = {tokens}u;\n{source}", format as u32)
                };
                match self {
                    Self::Few(format, tokens) => product(format, tokens, source!("mxfp4" "formats" "product" "product_few")),
                    Self::Many(format) => product(format, 32, source!("mxfp4" "formats" "product" "product_many")),
                    $(Self::$name => source!($($file)+).into(),)+
                }
            }
        }
    };
}

kernels! {
    Tick: "tick",
    Carry: "carry",
    Primitives: "primitives",
    Clear: "clear",
    Copy: "copy",
    Gather: "gather",
    Widen: "mxfp4" "formats" "widen",
    AnyProduct: "mxfp4" "formats" "product" "product_any",
    Experts: "mxfp4" "product_experts",
    Panel: "mxfp4" "formats" "panel",
    PanelProduct: "product_panels",
    Scale: "scale",
    Add: "add",
    Gate: "gate",
    Gelu: "gelu",
    Activate: "activate",
    Rotate: "rotate",
    RmsNorm: "rms_norm",
    MixScores: "sources" "mix_scores",
    Softmax: "mass" "softmax",
    Mix: "sources" "mix",
    Combine: "combine",
    ScatterAdd: "scatter_add",
    Absorb: "mxfp4" "formats" "absorb",
    Merge: "mass" "page" "merge",
    Weigh: "page" "weigh",
    Index: "index",
    Pick: "pick",
    Convolve: "history" "convolve",
    Shift: "history" "shift",
    Normalise: "normalise",
    Decay: "decay",
    Scan: "recurrence" "scan",
    Scan128: "recurrence" "scan_128",
    Replay: "replay",
}

pub struct Translated {
    pub module: naga::Module,
    pub info: ModuleInfo,
}

impl Translated {
    pub fn new(kernel: Kernel) -> Self {
        let source = kernel.source();
        let parsed = naga::front::wgsl::parse_str(&source);
        let mut module = parsed.unwrap_or_else(|error| panic!("{kernel:?}: {}", error.emit_to_string(&source)));
        let validate = |module: &naga::Module| {
            let info = Validator::new(ValidationFlags::all(), Capabilities::IMMEDIATES).validate(module);
            info.unwrap_or_else(|error| panic!("{kernel:?}: {}", error.emit_to_string(&source)))
        };
        naga::compact::compact(&mut module, naga::compact::KeepUnused::No);
        Self { info: validate(&module), module }
    }

    pub fn threads(&self) -> u32 {
        self.module.entry_points[0].workgroup_size[0]
    }

    /// Whether each is written. They are numbered from zero.
    pub fn bindings(&self) -> Vec<bool> {
        let describe = |(_, global): (_, &naga::GlobalVariable)| match global.space {
            naga::AddressSpace::Storage { access } => {
                Some((global.binding?.binding, access.contains(naga::StorageAccess::STORE)))
            }
            _ => None,
        };
        let mut bindings = Vec::from_iter(self.module.global_variables.iter().filter_map(describe));
        bindings.sort_unstable();
        assert!(bindings.iter().map(|(number, _)| *number).eq(0..bindings.len() as u32));
        bindings.into_iter().map(|(_, is_written)| is_written).collect()
    }

    fn argument_bytes(&self) -> u32 {
        let mut globals = self.module.global_variables.iter().map(|(_, global)| global);
        let arguments = globals.find(|global| global.space == naga::AddressSpace::Immediate).expect("arguments");
        self.module.types[arguments.ty].inner.size(self.module.to_ctx())
    }

    pub fn entry_points(&self, name: &'static str) -> Cow<'static, [wgpu::PassthroughShaderEntryPoint<'static>]> {
        vec![wgpu::PassthroughShaderEntryPoint { name: name.into(), workgroup_size: (self.threads(), 1, 1) }].into()
    }
}

#[derive(Clone)]
pub struct Pipeline {
    pub kernel: Kernel,
    pub wgpu: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
    pub threads: usize,
    pub arguments: usize,
}

impl Pipeline {
    pub fn new(device: &wgpu::Device, native: &Native, kernel: Kernel) -> Self {
        let translated = Translated::new(kernel);
        let entry = |(binding, is_written): (u32, bool)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage { read_only: !is_written },
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        };
        let entries = Vec::from_iter((0..).zip(translated.bindings()).map(entry));
        let layout =
            device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries });
        let whole = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label: None,
            bind_group_layouts: &[Some(&layout)],
            immediate_size: translated.argument_bytes(),
        });
        let code = native.code(&translated);
        let entry_point = code.entry_points[0].name.clone();
        // SAFETY: naga has validated it, and each operation checks the shapes that its kernel relies on.
        let module = unsafe { device.create_shader_module_passthrough(code) };
        let wgpu = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some(&format!("{kernel:?}")),
            layout: Some(&whole),
            module: &module,
            entry_point: Some(&entry_point),
            compilation_options: Default::default(),
            cache: None,
        });
        let arguments = translated.argument_bytes() as usize / 4;
        Self { kernel, wgpu, layout, threads: translated.threads() as usize, arguments }
    }
}
