//! The standard decoder against candle-transformers, which shares no code with it.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use candle_core::{DType, Tensor};
use candle_nn::{VarBuilder, VarMap};
use candle_transformers::models::{llama, qwen3, qwen3_moe};
use deltafin_kernels::Cpu;
use deltafin_kv::Keep;
use deltafin_verifier::Blueprint;
use serde_json::{Value, json};

const CPU: candle_core::Device = candle_core::Device::Cpu;
const TOKENS: usize = 24;

type Step = Box<dyn FnMut(&Tensor, usize) -> Tensor>;

/// Candle's logits after each token.
fn theirs(config: &Value, weights: VarBuilder, tokens: &[u32]) -> Vec<f32> {
    let mut step: Step = if config["model_type"] == "qwen3" {
        let mut model =
            qwen3::ModelForCausalLM::new(&serde_json::from_value(config.clone()).unwrap(), weights).unwrap();
        Box::new(move |token, position| model.forward(token, position).unwrap())
    } else if config["model_type"] == "qwen3_moe" {
        let mut model =
            qwen3_moe::ModelForCausalLM::new(&serde_json::from_value(config.clone()).unwrap(), weights).unwrap();
        Box::new(move |token, position| model.forward(token, position).unwrap())
    } else {
        let config = serde_json::from_value::<llama::LlamaConfig>(config.clone()).unwrap().into_config(false);
        let model = llama::Llama::load(weights, &config).unwrap();
        let mut cache = llama::Cache::new(true, DType::F32, &config, &CPU).unwrap();
        Box::new(move |token, position| model.forward(token, position, &mut cache).unwrap())
    };
    let logits = tokens.iter().enumerate().map(|(at, &token)| step(&Tensor::new(&[[token]], &CPU).unwrap(), at));
    logits.flat_map(|logits| logits.flatten_all().unwrap().to_vec1::<f32>().unwrap()).collect()
}

/// Ours: half of the tokens in one pass, a detour that is cut off again, then the rest one by one.
fn ours(folder: &Path, tokens: &[u32]) -> Vec<f32> {
    let mut model = Blueprint::open(&deltafin_storage::Store::alone(folder).unwrap(), false)
        .unwrap()
        .load_whole(Arc::new(Cpu::new(None, None).unwrap()), false)
        .unwrap();
    let (mut sequence, mut logits) = (model.new_sequence().unwrap(), Vec::new());
    let (first, rest) = tokens.split_at(tokens.len() / 2);
    for piece in [first].into_iter().chain(rest.chunks(1)) {
        let (rows, kept) = ([piece, &[1, 2, 3]].concat(), sequence.tokens().len() + piece.len());
        let pass = model.pass(&mut sequence, &rows, Keep::All, &mut |_| ControlFlow::Continue(())).unwrap();
        logits.extend(model.logits(&pass, 0..piece.len()).unwrap());
        model.commit(&mut sequence, pass, rows.len()).unwrap();
        sequence.truncate(kept);
    }
    logits
}

fn assert_same_logits(folder: &Path) {
    let config: Value = serde_json::from_slice(&std::fs::read(folder.join("config.json")).unwrap()).unwrap();
    let (mut random, vocab) = (fastrand::Rng::with_seed(5), config["vocab_size"].as_u64().unwrap() as u32);
    let tokens: Vec<_> = (0..TOKENS).map(|_| random.u32(0..vocab)).collect();
    let file = std::fs::read(folder.join("model.safetensors")).unwrap();
    let expected = theirs(&config, VarBuilder::from_buffered_safetensors(file, DType::F32, &CPU).unwrap(), &tokens);
    let found = ours(folder, &tokens);
    assert_eq!((found.len(), expected.len()), (TOKENS * vocab as usize, found.len()));
    assert!(expected.iter().any(|logit| logit.abs() > 1.0));
    for (ours, theirs) in found.iter().zip(&expected) {
        assert!((ours - theirs).abs() < 2e-4, "{ours} should be {theirs}: {config}");
    }
}

/// Candle says which tensors there are; each gets seeded values, the norms too.
fn random_model(changes: Value) -> tempfile::TempDir {
    let mut config = json!({
        "vocab_size": 101, "hidden_size": 60, "intermediate_size": 77, "num_hidden_layers": 2, "num_attention_heads": 6,
        "num_key_value_heads": 2, "rms_norm_eps": 1e-3, "rope_theta": 50.0, "max_position_embeddings": 64,
        "hidden_act": "silu", "attention_bias": false, "use_sliding_window": false, "max_window_layers": 2,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let (variables, folder) = (VarMap::new(), tempfile::tempdir().unwrap());
    theirs(&config, VarBuilder::from_varmap(&variables, DType::F32, &CPU), &[]);
    let tensor = |(name, variable): (&String, &candle_core::Var)| {
        let mut random =
            fastrand::Rng::with_seed(name.bytes().fold(0, |seed, byte| (seed * 31 + u64::from(byte)) % 999_983));
        let mean = if variable.rank() == 1 { 1.0 } else { 0.0 };
        let values = (0..variable.elem_count()).map(|_| mean + 0.6 * (random.f32() - 0.5)).collect();
        (name.clone(), Tensor::from_vec(values, variable.shape(), &CPU).unwrap().to_dtype(DType::BF16).unwrap())
    };
    let tensors = variables.data().lock().unwrap().iter().map(tensor).collect();
    candle_core::safetensors::save(&tensors, folder.path().join("model.safetensors")).unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

#[test]
fn qwen3_matches_candle() {
    assert_same_logits(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../mini/qwen-mini"));
    assert_same_logits(
        random_model(json!({"model_type": "qwen3", "head_dim": 14, "tie_word_embeddings": false})).path(),
    );
}

#[test]
fn qwen3_moe_matches_candle() {
    for (step, renormalises) in [(1, true), (2, false)] {
        let changes = json!({
            "model_type": "qwen3_moe", "head_dim": 14, "tie_word_embeddings": false, "num_experts": 11,
            "num_experts_per_tok": 3, "moe_intermediate_size": 19, "decoder_sparse_step": step,
            "norm_topk_prob": renormalises,
        });
        assert_same_logits(random_model(changes).path());
    }
}

#[test]
fn llama_matches_candle() {
    assert_same_logits(random_model(json!({"model_type": "llama", "tie_word_embeddings": true})).path());
    // Its five pairs turn 5.1, 2.3, 1.1, 0.5 and 0.2 times in 32 positions: kept, blended and slowed.
    let scaling = json!({
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    });
    assert_same_logits(random_model(json!({"model_type": "llama", "rope_scaling": scaling})).path());
}
