//! What can't be reached from outside: faults, small bindings, and the code that other devices would get.

use std::fmt::Write;
use std::process::Command;

use super::kernels::{Kernel, Translated};
use super::memory::Span;
use super::queue::Queue;
use super::*;

fn device() -> Portable {
    let cpu = Cpu::with_subnormals(None, None, Subnormals::Flush).unwrap();
    Portable::unchecked(&Adapter::all(Api::OWN).unwrap()[0], 1 << 30, cpu).unwrap()
}

fn bf16(rows: usize, cols: usize) -> Matrix {
    let mut random = fastrand::Rng::with_seed(1);
    let weight = |at| if at % 1000 == 0 { 0 } else { ((random.f32() - 0.5).to_bits() >> 16) as u16 };
    Matrix::new(
        Format::Bf16,
        rows,
        cols,
        (0..rows * cols).map(weight).flat_map(u16::to_le_bytes).collect(),
        Default::default(),
    )
}

#[test]
fn every_kernel_is_valid_and_its_msl_takes_only_what_wgpu_binds() {
    for kernel in Kernel::all() {
        let translated = Translated::new(kernel);
        let text = msl::write(&translated);
        assert!(text.starts_with("#pragma METAL fp math_mode(safe)\n#pragma METAL fp contract(off)\n"));
        let parameters = text.split_once("kernel void").unwrap().1.split_once(") {\n").unwrap().0;
        let slots = parameters.split("[[buffer(").skip(1).map(|rest| rest.split_once(')').unwrap().0.parse().unwrap());
        let mut slots: Vec<usize> = slots.collect();
        slots.sort_unstable();
        assert_eq!(slots, Vec::from_iter(0..=translated.bindings().len()), "{kernel:?}");
        assert!(!parameters.contains("threadgroup ") && !text.contains("_buffer_sizes."), "{kernel:?}");
    }
}

#[test]
#[ignore = "needs a Metal or Vulkan device"]
fn on_gpu_work_that_was_dropped_fails_every_later_download() {
    let device = device();
    let x = device.upload(&[1.0; 4], 4).unwrap();
    assert!(device.download(&x).is_ok() && !device.is_lost());
    lock(&device.queue).passes += 1;
    for _ in 0..2 {
        assert!(device.download(&x).unwrap_err().to_string().contains("dropped some of its work"));
    }
    assert!(device.is_lost());
}

#[test]
#[ignore = "needs a Metal or Vulkan device"]
fn on_gpu_a_lost_device_is_an_error() {
    let device = device();
    let x = device.upload(&[1.0; 64], 64).unwrap();
    device.finish().unwrap();
    device.memory.device.destroy();
    let result = device.linears(&[&bf16(8, 64)], &x).and_then(|y| device.download(&y[0]));
    assert!(result.unwrap_err().to_string().starts_with("the GPU failed") && device.is_lost());
}

#[test]
#[ignore = "needs a Metal or Vulkan device"]
fn on_gpu_a_wrong_product_is_caught_within_its_pass() {
    let (device, weights) = (device(), bf16(8, 64));
    let pass = || device.linears(&[&weights], &device.embed(&weights, &[3, 4]).unwrap()).unwrap().remove(0);
    assert!(device.download(&pass()).is_ok());
    let y = pass();
    let sample = span(&lock(&device.audit).sample.as_ref().unwrap().0);
    device.copy_run(&sample, 2 * 64, &span(&device.upload(&[7.0], 1).unwrap()), 0, 1).unwrap();
    assert!(device.download(&y).unwrap_err().to_string().contains("it gave 7e0 for a product"));
    assert!(device.is_lost());
}

#[test]
#[ignore = "needs a Metal or Vulkan device"]
fn on_gpu_weights_larger_than_a_binding_are_split_by_rows() {
    let (device, cols) = (device(), 4096);
    let rows = (device.memory.largest as usize / cols).min(1 << 15) * 3 / 4;
    let plain = bf16(rows, cols);
    let ids = [0, rows as u32 - 1];
    for matrix in [device.pack(&plain).unwrap(), plain] {
        let expected = device.cpu.linears(&[&matrix], &device.cpu.embed(&matrix, &ids).unwrap()).unwrap();
        let settled = device.settle(matrix.clone(), true).unwrap();
        assert_eq!(weights::parts(&settled).len() > 1, matrix.bytes() > device.memory.largest);
        let found = device.linears(&[&settled], &device.embed(&settled, &ids).unwrap()).unwrap();
        assert!(device.download(&found[0]).unwrap() == expected[0].values());
    }
}

#[test]
#[ignore = "needs a Metal or Vulkan device"]
fn on_gpu_a_slab_is_read_in_place_at_any_offset_and_the_budget_holds() {
    let (device, plain) = (device(), bf16(40, 64));
    let x = device.upload(&[0.5; 64], 64).unwrap();
    let expected = device.download(&device.linear(&device.on_card(&plain).unwrap(), &x).unwrap()).unwrap();
    for offset in [0, 8, 4104, 2] {
        let mut map = memmap2::MmapMut::map_anon(1 << 16).unwrap();
        map[offset..][..plain.values.len()].copy_from_slice(&plain.values);
        let map = Arc::new(memmap2::MmapRaw::from(map));
        let _pin = device.pin(map.clone());
        // SAFETY: the mapping outlives the matrix.
        let bytes =
            bytes::Bytes::from_static(unsafe { std::slice::from_raw_parts(map.as_ptr().add(offset), 40 * 128) });
        let room = device.room();
        let placed = device.on_card(&Matrix::new(Format::Bf16, 40, 64, bytes, Default::default())).unwrap();
        assert_eq!(device.room() == room, device.reads_in_place() && offset % 8 == 0);
        assert_eq!(device.download(&device.linear(&placed, &x).unwrap()).unwrap(), expected);
    }
    let blocks = Vec::from_iter((0..20).map_while(|_| device.blank(1 << 12, 1 << 12).ok()));
    assert_eq!(blocks.len(), 15);
    assert!(device.zeros(1 << 12, 1 << 12).err().unwrap().to_string().contains("out of memory") && !device.is_lost());
}

#[test]
#[ignore = "needs a Metal or Vulkan device"]
fn on_gpu_panels_in_many_pieces_give_the_processors_bits() {
    let (device, plain) = (device(), bf16(300, 416));
    let values = Vec::from_iter((0..2100 * 416).map(|at| (at % 89) as f32 - 44.5));
    lock(&device.queue).most_operations = 1 << 27;
    for matrix in [device.pack(&plain).unwrap(), plain] {
        let expected = device.cpu.linears(&[&matrix], &Buffer::from_values(values.clone(), 416)).unwrap();
        let found = device.product(&device.on_card(&matrix).unwrap(), &device.upload(&values, 416).unwrap(), 7..2100);
        assert!(device.download(&found.unwrap()).unwrap() == expected[0].values()[7 * 300..]);
    }
    assert!(lock(&device.queue).has_run(Kernel::PanelProduct));
}

#[cfg(not(target_os = "macos"))]
#[test]
#[ignore = "needs lavapipe or a card with a copy engine"]
fn on_gpu_uploads_beside_the_kernels_give_the_same_bits_in_a_budget_that_holds_only_a_few() {
    let adapter = Adapter { is_unified: false, ..Adapter::all(Api::OWN).unwrap().remove(0) };
    let cpu = Cpu::with_subnormals(None, None, Subnormals::Flush).unwrap();
    let device = Portable::unchecked(&adapter, 8 << 20, cpu).unwrap();
    let matrices = Vec::from_iter(
        (0..9).map(|index| device.settle(bf16(1100 + 50 * (index % 2), 512 + 16 * index), false).unwrap()),
    );
    let room = device.room();
    let mut found = Vec::new();
    for matrix in matrices.iter().cycle().take(30) {
        let x = vec![0.25; matrix.cols()];
        let on_card = device.on_card(matrix).unwrap();
        let is_on_bus = weights::parts(&on_card)[0].values.arrival.is_some();
        let product = device.linear(&on_card, &device.upload(&x, x.len()).unwrap()).unwrap();
        found.push((
            product,
            device.cpu.linears(&[matrix], &Buffer::from_values(x, matrix.cols())).unwrap().remove(0),
            is_on_bus,
        ));
    }
    assert!(found.iter().filter(|(.., is_on_bus)| *is_on_bus).count() > 20);
    for (product, expected, _) in found {
        assert_eq!(device.download(&product).unwrap(), expected.values());
    }
    device.finish().unwrap();
    assert_eq!(device.room(), room);
}

/// A dispatch, with its bindings before and after.
pub struct Call {
    kernel: Kernel,
    grid: [u32; 3],
    arguments: Vec<u32>,
    bindings: [Vec<Vec<f32>>; 2],
}

fn contents(queue: &mut Queue, bindings: &[&Span]) -> Vec<Vec<f32>> {
    bindings.iter().map(|span| queue.read(&[(span, span.size as usize / 4)]).unwrap()).collect()
}

impl Call {
    /// `Carry` reads the inbox, which reading would empty. The test calls it on blocks.
    pub fn before(
        queue: &mut Queue,
        kernel: Kernel,
        grid: [u32; 3],
        bindings: &[&Span],
        arguments: &[u32],
    ) -> Option<Self> {
        queue.calls.as_ref()?;
        let is_readable = bindings.iter().all(|span| span.buffer.usage().contains(wgpu::BufferUsages::COPY_SRC));
        is_readable.then(|| Self {
            kernel,
            grid,
            arguments: arguments.into(),
            bindings: [contents(queue, bindings), Vec::new()],
        })
    }

    pub fn after(call: Option<Self>, queue: &mut Queue, bindings: &[&Span]) {
        if let Some(mut call) = call {
            call.bindings[1] = contents(queue, bindings);
            queue.calls.as_mut().unwrap().push(call);
        }
    }
}

/// A function that calls the kernel with what Metal would give each parameter, going by its attribute alone.
fn caller(text: &str) -> String {
    let parameters = text.split_once("kernel void main_(\n").unwrap().1.split_once("\n) {\n").unwrap().0;
    let argument = |parameter: &str| match parameter.split_once("[[").unwrap().1.trim_end_matches(']') {
        slot if slot.starts_with("buffer") => slot.into(),
        builtin => format!("place.{builtin}"),
    };
    let arguments = Vec::from_iter(parameters.lines().map(argument)).join(", ");
    format!("void call(const Place& place) {{ main_({arguments}); }}")
}

/// It shows that the edit and the slots are right, and nothing of Apple's compiler.
#[test]
#[ignore = "needs a Vulkan device and a C++ compiler"]
fn as_cpp_the_msl_gives_the_bits_of_every_call_of_the_self_check() {
    let device = device();
    lock(&device.queue).calls = Some(Vec::new());
    device.check().unwrap();
    let (from, to) = (device.upload(&[3.0; 70], 70).unwrap(), device.zeros(1, 80).unwrap());
    lock(&device.queue).carry(&span(&to), 16, &span(&from), 280).unwrap();
    lock(&device.queue).dispatch(Kernel::Tick, [1; 3], &[&span(&to)], &[1], 0).unwrap();
    let calls = lock(&device.queue).calls.take().unwrap();

    let mut program = String::from(include_str!("metal_shim.hpp"));
    let mut table = String::new();
    for (number, kernel) in Kernel::all().enumerate() {
        assert!(calls.iter().any(|call| call.kernel == kernel), "{kernel:?}");
        let translated = Translated::new(kernel);
        let text = msl::write(&translated);
        let body = Vec::from_iter(text.lines().filter(|line| !line.starts_with("#include"))).join("\n");
        // In a parameter it names an address space, and in a body memory that the threads share.
        let (helpers, entry) = body.split_once("kernel void").unwrap();
        let entry = entry.replace("    threadgroup ", "    static ");
        writeln!(program, "namespace k{number} {{\n{helpers}kernel void{entry}\n{}\n}}", caller(&text)).unwrap();
        write!(table, "{{k{number}::call, {}}}, ", translated.threads()).unwrap();
    }
    writeln!(program, "int main(int, char** paths) {{ Kernel all[] = {{{table}}}; replay(all, paths[1], paths[2]); }}")
        .unwrap();

    let mut script = Vec::new();
    for call in &calls {
        script.push(Kernel::all().position(|kernel| kernel == call.kernel).unwrap() as u32);
        script.extend(call.grid);
        script.push(1 + call.bindings[0].len() as u32);
        for words in
            [&call.arguments[..]].into_iter().chain(call.bindings[0].iter().map(|values| bytemuck::cast_slice(values)))
        {
            script.push(words.len() as u32);
            script.extend(words);
        }
    }
    let folder = tempfile::tempdir().unwrap();
    let [source, binary, input, output] = ["all.cpp", "all", "input", "output"].map(|name| folder.path().join(name));
    std::fs::write(&source, program).unwrap();
    std::fs::write(&input, bytemuck::cast_slice(&script)).unwrap();
    let flags = ["-std=c++20", "-w", "-mfma", "-ffp-contract=off", "-fsingle-precision-constant", "-o"];
    assert!(Command::new("g++").args(flags).args([&binary, &source]).status().unwrap().success());
    assert!(Command::new(&binary).args([&input, &output]).status().unwrap().success());

    let results: Vec<f32> = bytemuck::pod_collect_to_vec(&std::fs::read(&output).unwrap());
    let mut rest = &results[..];
    for call in &calls {
        for expected in &call.bindings[1] {
            let found = rest.split_off(..expected.len()).unwrap();
            let is_same = |(a, b): (&f32, &f32)| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
            assert_eq!(found.iter().zip(expected).position(|pair| !is_same(pair)), None, "{:?}", call.kernel);
        }
    }
}

#[cfg(not(target_os = "macos"))]
#[test]
#[ignore = "needs spirv-val"]
fn spirv_val_passes_every_edited_kernel() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (kernel, is_offered) in Kernel::all().flat_map(|kernel| [(kernel, false), (kernel, true)]) {
        let controls =
            spirv::Controls { preserves_specials: is_offered, flushes: is_offered, promises_fma: is_offered };
        std::fs::write(file.path(), bytemuck::cast_slice(&spirv::write(&Translated::new(kernel), controls))).unwrap();
        let output = Command::new("spirv-val").arg(file.path()).output().unwrap();
        assert!(output.status.success(), "{kernel:?}: {}", String::from_utf8_lossy(&output.stderr));
    }
}
