//! K3's vision tower at its true size, with random weights, against the F32 peak.
//!
//! `cargo bench -p deltafin-verifier --bench tower [-- WIDTHxHEIGHT] [cuda]` fails if the target is missed. It writes
//! 0.9 GB to the temporary folder. The time includes reading the weights.

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;

use deltafin_kernels::cuda::{Cuda, Gpu};
use deltafin_kernels::{Cpu, Device, ceilings};
use deltafin_kv::Keep;
use deltafin_storage::{Size, Store};
use deltafin_verifier::Blueprint;
use serde_json::json;

const TARGET: f64 = 0.5;
const BLOCKS: usize = 27;
const HIDDEN: usize = 7168;

/// The tower's, and those of the least text model that is as wide as K3.
fn tensors() -> Vec<(String, Vec<usize>)> {
    let mut all = Vec::new();
    let mut add = |prefix: &str, own: &[(&str, &[usize])]| {
        all.extend(own.iter().map(|(name, shape)| (format!("{prefix}.{name}.weight"), shape.to_vec())));
    };
    let (narrow, wide): (&[usize], &[usize]) = (&[2, HIDDEN], &[HIDDEN, 2]);
    add("model", &[("embed_tokens", narrow), ("norm", &[HIDDEN])]);
    add("model.layers.0", &[("input_layernorm", &[HIDDEN]), ("post_attention_layernorm", &[HIDDEN])]);
    add("model.layers.0.self_attn", &[("q_proj", narrow), ("k_proj", narrow), ("v_proj", narrow), ("o_proj", wide)]);
    add("model.layers.0.mlp", &[("gate_proj", narrow), ("up_proj", narrow), ("down_proj", wide)]);
    add("vision_tower.patch_embed", &[("proj", &[1024, 3, 14, 14]), ("pos_emb", &[64, 64, 1024])]);
    for block in (0..BLOCKS).map(|block| format!("vision_tower.encoder.blocks.{block}")) {
        add(&block, &[("norm0", &[1024]), ("wqkv", &[4608, 1024]), ("wo", &[1024, 1536])]);
        add(&block, &[("norm1", &[1024]), ("mlp.fc0", &[4096, 1024]), ("mlp.fc1", &[1024, 4096])]);
    }
    add("vision_tower.encoder", &[("final_layernorm", &[1024])]);
    add("mm_projector", &[("proj.0", &[4096, 4096]), ("proj.2", &[HIDDEN, 4096]), ("post_norm", &[HIDDEN])]);
    all
}

fn write_model(folder: &Path) -> std::io::Result<()> {
    let config = json!({
        "model_type": "llama", "hidden_size": HIDDEN, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 2,
        "intermediate_size": 2, "vocab_size": 2, "max_position_embeddings": 65536, "rms_norm_eps": 1e-5,
        "rope_theta": 1e4, "tie_word_embeddings": true,
        "vision_config": {
            "patch_size": 14, "vt_num_hidden_layers": BLOCKS, "vt_hidden_size": 1024, "mm_hidden_size": 1024,
            "qkv_hidden_size": 1536, "vt_num_attention_heads": 12, "vt_intermediate_size": 4096,
            "init_pos_emb_height": 64, "init_pos_emb_width": 64, "projector_ln_eps": 1e-5, "text_hidden_size": HIDDEN,
            "merge_kernel_size": [2, 2], "merge_type": "sd2_tpool", "mm_projector_type": "patchmergerv2",
            "norm_type": "rmsnorm", "mlp_type": "mlp2", "pos_emb_type": "divided_fixed",
            "pos_emb_interpolation_mode": "bilinear", "activation_func": "gelu_pytorch_tanh",
            "projector_hidden_act": "gelu", "attn_bias": false, "linear_bias": false, "patch_embed_proj_bias": false,
        },
    });
    std::fs::write(folder.join("config.json"), config.to_string())?;
    let mut header = json!({});
    let mut data = Vec::new();
    for (name, shape) in tensors() {
        let start = data.len();
        // Norms are one, and the rest are of either sign and about 0.02.
        let value = || if shape.len() == 1 { 0x3f80 } else { fastrand::u16(..) & 0x80ff | 0x3c00 };
        data.extend(std::iter::repeat_with(value).take(shape.iter().product()).flat_map(u16::to_le_bytes));
        header[name] = json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, data.len()]});
    }
    let header = header.to_string();
    let mut file = std::fs::File::create(folder.join("model.safetensors"))?;
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].iter().try_for_each(|part| file.write_all(part))
}

/// Of all the matrix products and attention.
fn operations(patches: usize) -> f64 {
    let per_patch = 588 * 1024 + BLOCKS * 1024 * (4608 + 1536 + 2 * 4096) + 4096 * (4096 + HIDDEN) / 4;
    2.0 * patches as f64 * (per_patch + BLOCKS * 2 * 1536 * patches) as f64
}

/// In bytes, where Linux tells.
fn resident() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim_end_matches("kB").trim().parse().ok());
    1024 * line.unwrap_or(0)
}

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let size =
        std::env::args().find_map(|word| word.split_once('x').and_then(|(w, h)| w.parse().ok().zip(h.parse().ok())));
    let (width, height): (usize, usize) = size.unwrap_or((1920, 1080));
    let grid = [height, width].map(|side| side.div_ceil(28) * 2);
    let (patches, cpu) = (grid[0] * grid[1], Cpu::new(None, None)?);
    let threads = cpu.threads();
    let gpu = std::env::args().any(|word| word == "cuda").then(|| Gpu::find(0)).transpose()?;
    let device: Arc<dyn Device> = match &gpu {
        Some(gpu) => Arc::new(Cuda::open(gpu, None, gpu.free, cpu)?),
        None => Arc::new(cpu),
    };
    let folder = tempfile::tempdir()?;
    write_model(folder.path())?;
    // Starts the peak of the memory anew.
    std::fs::write("/proc/self/clear_refs", "5").ok();
    let blueprint = Blueprint::open(&Store::alone(folder.path())?, false)?;
    let planned = blueprint.tower().ok_or("no tower")?.map_err(|cause| cause.to_string())?.bytes(patches / 4);
    let mut model = blueprint.load_whole(device.clone(), gpu.is_some())?;
    let mut segment = model.new_segment(&model.new_sequence()?, &vec![0; patches / 4], Keep::All);
    model.embed_segment(&mut segment, &vec![0; patches / 4])?;
    let before = resident();

    // The processor's ceiling is measured between the blocks, as it varies.
    let mut peaks = Vec::new();
    let mut start = Instant::now();
    let mut image = model.begin_image(grid, &|_, out| out.extend((0..588).map(|_| 2.0 * fastrand::f32() - 1.0)))?;
    while model.advance_image(&mut image)? {
        let pause = Instant::now();
        peaks.push(gpu.as_ref().map_or_else(|| 1e9 * ceilings::arithmetic(threads), |gpu| gpu.arithmetic));
        start += pause.elapsed();
    }
    model.place_image(&image, 0, &mut segment)?;
    device.download(&*segment.tiles[0].streams[0].load(&*device)?)?;
    let seconds = start.elapsed().as_secs_f64();

    let (speed, peak) = (operations(patches) / seconds, peaks.iter().sum::<f64>() / peaks.len() as f64);
    let verdict = if speed < TARGET * peak { "MISSED" } else { "met" };
    println!("{width} x {height}, {patches} patches: {seconds:.1} s, {:.0} GFLOP/s", speed / 1e9);
    println!("{:.0}% of the peak of {:.0}; target {:.0}%, {verdict}", 100.0 * speed / peak, peak / 1e9, 100.0 * TARGET);
    println!("the host's memory grew by {}; the plan allows {}", Size(resident() - before), Size(planned));
    Ok(if speed < TARGET * peak { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
