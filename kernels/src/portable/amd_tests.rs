//! What AMD's compiler makes of the kernels. Mesa's RADV compiles for the card in `RADV_FORCE_FAMILY` without one being
//! there, but wgpu can't open such a device.

use std::ffi::CStr;

use ash::khr::pipeline_executable_properties as executables;
use ash::vk;

use super::adapter::ARGUMENT_BYTES;
use super::kernels::{Kernel, Translated};
use super::spirv::{self, Controls, DECORATE, EXT_INST, GLSL_FMA, NO_CONTRACTION};

/// It has three operands, as an FMA does.
const GLSL_CLAMP: u32 = 43;
const ASSEMBLY_BYTES: usize = 16 << 20;

struct Compiler {
    _entry: ash::Entry,
    device: ash::Device,
    executables: executables::Device,
}

impl Compiler {
    fn new() -> Self {
        // SAFETY: each description outlives its call, and nothing is destroyed.
        unsafe {
            let entry = ash::Entry::load().unwrap();
            let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_2);
            let description = vk::InstanceCreateInfo::default().application_info(&application);
            let instance = entry.create_instance(&description, None).unwrap();
            let card = instance.enumerate_physical_devices().unwrap()[0];
            assert_eq!(instance.get_physical_device_properties(card).vendor_id, 0x1002);
            let queues = [vk::DeviceQueueCreateInfo::default().queue_priorities(&[1.0])];
            let extensions = [executables::NAME.as_ptr()];
            let description =
                vk::DeviceCreateInfo::default().queue_create_infos(&queues).enabled_extension_names(&extensions);
            let device = instance.create_device(card, &description, None).unwrap();
            Self { _entry: entry, executables: executables::Device::new(&instance, &device), device }
        }
    }

    fn pipeline(&self, words: &[u32], bindings: usize) -> vk::Pipeline {
        let (device, compute) = (&self.device, vk::ShaderStageFlags::COMPUTE);
        let storage = vk::DescriptorSetLayoutBinding::default().descriptor_type(vk::DescriptorType::STORAGE_BUFFER);
        let storage = storage.descriptor_count(1).stage_flags(compute);
        let bindings = Vec::from_iter((0..bindings as u32).map(|number| storage.binding(number)));
        let arguments = [vk::PushConstantRange::default().stage_flags(compute).size(ARGUMENT_BYTES)];
        // SAFETY: as above.
        unsafe {
            let set = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
            let sets = [device.create_descriptor_set_layout(&set, None).unwrap()];
            let layout = vk::PipelineLayoutCreateInfo::default().set_layouts(&sets).push_constant_ranges(&arguments);
            let module = device.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(words), None).unwrap();
            let description = vk::ComputePipelineCreateInfo::default()
                .flags(vk::PipelineCreateFlags::CAPTURE_INTERNAL_REPRESENTATIONS_KHR)
                .stage(vk::PipelineShaderStageCreateInfo::default().stage(compute).module(module).name(c"main"))
                .layout(device.create_pipeline_layout(&layout, None).unwrap());
            device.create_compute_pipelines(vk::PipelineCache::null(), &[description], None).unwrap()[0]
        }
    }

    fn assembly(&self, words: &[u32], bindings: usize) -> String {
        let executable = vk::PipelineExecutableInfoKHR::default().pipeline(self.pipeline(words, bindings));
        let mut text = vec![0u8; ASSEMBLY_BYTES];
        // The last of its three forms is the machine's own.
        let mut forms = [vk::PipelineExecutableInternalRepresentationKHR::default(); 3];
        forms[2] = forms[2].data(&mut text);
        let get = self.executables.fp().get_pipeline_executable_internal_representations_khr;
        // SAFETY: there is room for three forms, and the last has its buffer's size.
        unsafe { get(self.device.handle(), &executable, &mut 3, forms.as_mut_ptr()) }.result().unwrap();
        assert_eq!(forms[2].name_as_c_str(), Ok(c"Assembly"));
        CStr::from_bytes_until_nul(&text).unwrap().to_string_lossy().into()
    }
}

fn edited(words: &[u32], edit: impl Fn(&mut Vec<u32>)) -> Vec<u32> {
    let (header, mut all) = spirv::instructions(words);
    all.iter_mut().for_each(edit);
    [header, &all.concat()].concat()
}

fn fma_to_clamp(words: &mut [u32]) {
    if let [first, _, _, _, name @ GLSL_FMA, ..] = words
        && *first & 0xffff == EXT_INST
    {
        *name = GLSL_CLAMP;
    }
}

fn allow_contraction(words: &mut Vec<u32>) {
    if words[0] & 0xffff == DECORATE && words[2] == NO_CONTRACTION {
        words.clear();
    }
}

/// The instructions on F32 whose names have one of these.
fn count(assembly: &str, names: &[&str]) -> usize {
    let is_counted = |word: &&str| word.contains("_f32") && names.iter().any(|name| word.contains(name));
    assembly.split_whitespace().filter(is_counted).count()
}

#[test]
#[ignore = "needs RADV, and RADV_FORCE_FAMILY"]
fn radv_keeps_our_fmas_and_fuses_nothing_else() {
    let compiler = Compiler::new();
    let controls = Controls { preserves_specials: true, flushes: true, promises_fma: false };
    for kernel in Kernel::all() {
        let translated = Translated::new(kernel);
        let assembly = |words: &[u32]| compiler.assembly(words, translated.bindings().len());
        let ours = spirv::write(&translated, controls);
        let without_fmas = edited(&ours, |words| fma_to_clamp(words));
        let [with, without] = [assembly(&ours), assembly(&without_fmas)];

        assert_eq!(count(&without, &["_fma", "_mad", "_mac"]), 0, "{kernel:?} has been fused");
        assert_eq!(count(&with, &["_mad", "_mac"]), 0, "{kernel:?} rounds twice");
        assert_eq!(count(&with, &["_fma"]) > 0, ours != without_fmas, "{kernel:?} has lost its FMAs");
        if kernel == Kernel::Primitives {
            let unguarded = assembly(&edited(&without_fmas, allow_contraction));
            assert!(count(&unguarded, &["_fma"]) > 0, "this test can't see a fusion");
        }
    }
}
