//! K3's dimensions, and the switches that it must have.

use deltafin_kernels::{Activation, LatentHeads, MXFP4_GROUP};
use deltafin_storage::{Config, StorageError};

type Result<T> = std::result::Result<T, StorageError>;

const MAX_LAYERS: usize = 4096;
/// Of the indexer's heads, and of their width.
const MAX_INDEX_SIZE: usize = 4096;

#[derive(Clone, Copy)]
pub struct KdaDims {
    pub heads: usize,
    pub dim: usize,
    pub taps: usize,
    pub decay_floor: f32,
}

#[derive(Clone, Copy)]
pub struct MlaDims {
    pub heads: LatentHeads,
    pub query_rank: usize,
    pub latent_rank: usize,
}

impl MlaDims {
    /// The queries before and after absorbing, the mean latents, the values and their gate.
    pub fn values_per_row(&self) -> usize {
        let heads = self.heads;
        heads.count * (heads.plain + 2 * (heads.shared + self.latent_rank + heads.value)) + 2 * self.query_rank
    }
}

#[derive(Clone, Copy)]
pub struct IndexDims {
    pub heads: usize,
    pub width: usize,
    /// The positions that a token attends to.
    pub count: usize,
}

impl IndexDims {
    /// `None` for K3. With dense attention in its place, K3.1 would be another model.
    fn read(whole: &Config, text: &Config, linear: &Config) -> Result<Option<Self>> {
        if whole.text("model_type")? == "kimi_k3" {
            let refusal = || text.complain("dsa_config", "is set, but only `model_type` kimi_k31 has an indexer");
            return if text.has("dsa_config") { Err(refusal()) } else { Ok(None) };
        }
        let index = text.section("dsa_config")?;
        if index.counts("dsa_layers")? != linear.counts("full_attn_layers")? {
            return Err(index.complain("dsa_layers", "must be the same as `full_attn_layers`"));
        }
        index.require("index_k_norm_type", "layernorm")?;
        index.require("index_rope_dim", 0)?;
        index.require("index_topk_freq", 1)?;
        Ok(Some(Self {
            heads: index.within("index_num_heads", 1, MAX_INDEX_SIZE)?,
            width: index.within("index_head_dim", 1, MAX_INDEX_SIZE)?,
            count: index.size("index_topk")?,
        }))
    }

    /// Its queries, weights and keys, and attention's means before they are stacked.
    pub fn values_per_row(&self, mla: &MlaDims) -> usize {
        (self.heads + 2) * (self.width + 1) + mla.heads.count * mla.latent_rank
    }
}

#[derive(Clone, Copy)]
pub struct MoeDims {
    pub experts: usize,
    pub per_row: usize,
    pub latent: usize,
    pub inner: usize,
    pub shared: usize,
    pub scale: f32,
}

pub struct Dims {
    pub hidden: usize,
    pub vocab: usize,
    pub max_context: usize,
    pub epsilon: f32,
    /// Layers in a block of attention over depth.
    pub block: usize,
    pub layer_is_kda: Vec<bool>,
    pub dense_layers: usize,
    pub dense_inner: usize,
    pub activation: Activation,
    pub kda: KdaDims,
    pub mla: MlaDims,
    pub index: Option<IndexDims>,
    pub moe: MoeDims,
}

impl Dims {
    pub fn mla_layers(&self) -> usize {
        self.layer_is_kda.iter().filter(|&&is_kda| !is_kda).count()
    }

    pub fn read(whole: &Config) -> Result<Self> {
        let text = whole.section("text_config")?;
        let linear = text.section("linear_attn_config")?;
        check_switches(whole, &text, &linear)?;
        let heads = LatentHeads {
            count: text.size("num_attention_heads")?,
            plain: text.count("qk_nope_head_dim")?,
            shared: text.count("qk_rope_head_dim")?,
            value: text.size("v_head_dim")?,
        };
        if heads.plain + heads.shared == 0 {
            return Err(text.complain("qk_nope_head_dim", "and `qk_rope_head_dim` can't both be 0"));
        }
        text.require("num_key_value_heads", heads.count)?;
        let decay_floor = linear.number("gate_lower_bound")? as f32;
        if decay_floor > 0.0 {
            return Err(linear.complain("gate_lower_bound", "is above zero, so KDA's state would grow without end"));
        }
        let experts = text.size("num_experts")?;
        Ok(Self {
            hidden: text.size("hidden_size")?,
            vocab: text.size("vocab_size")?,
            max_context: text.size("max_position_embeddings")?,
            epsilon: text.positive("rms_norm_eps")? as f32,
            block: text.size("attn_res_block_size")?,
            layer_is_kda: layer_kinds(&linear, text.within("num_hidden_layers", 1, MAX_LAYERS)?)?,
            dense_layers: text.count("first_k_dense_replace")?,
            dense_inner: text.size("intermediate_size")?,
            activation: Activation::Situ {
                gate_cap: text.positive("activation_situ_beta")? as f32,
                up_cap: text.positive("activation_situ_linear_beta")? as f32,
            },
            kda: KdaDims {
                heads: linear.size("num_heads")?,
                dim: linear.size("head_dim")?,
                taps: linear.size("short_conv_kernel_size")?,
                decay_floor,
            },
            mla: MlaDims { heads, query_rank: text.size("q_lora_rank")?, latent_rank: text.size("kv_lora_rank")? },
            index: IndexDims::read(whole, &text, &linear)?,
            moe: MoeDims {
                experts,
                per_row: text.within("num_experts_per_token", 2, experts)?,
                latent: whole_groups(&text, "routed_expert_hidden_size")?,
                inner: whole_groups(&text, "moe_intermediate_size")?,
                shared: text.count("num_shared_experts")?,
                scale: text.number("routed_scaling_factor")? as f32,
            },
        })
    }
}

fn check_switches(whole: &Config, text: &Config, linear: &Config) -> Result<()> {
    text.require_if_set("model_type", "kimi_linear")?;
    text.require("hidden_act", "situ")?;
    text.require("moe_router_activation_func", "sigmoid")?;
    for switch in ["mla_use_nope", "mla_use_output_gate", "latent_moe_use_norm", "moe_renormalize"] {
        text.require(switch, true)?;
    }
    linear.require("use_full_rank_gate", true)?;
    whole.require_if_set("tie_word_embeddings", false)?;
    text.require_if_set("tie_word_embeddings", false)?;
    text.require_if_set("moe_layer_freq", 1)?;
    text.require_if_set("num_expert_group", 1)?;
    text.section("quantization_config")?.require("format", "mxfp4-pack-quantized")
}

fn whole_groups(text: &Config, name: &str) -> Result<usize> {
    match text.size(name)? {
        width if width.is_multiple_of(MXFP4_GROUP) => Ok(width),
        width => Err(text.complain(name, format_args!("is {width}, but MXFP4 needs a multiple of {MXFP4_GROUP}"))),
    }
}

fn layer_kinds(linear: &Config, layers: usize) -> Result<Vec<bool>> {
    let (kda, mla) = (linear.counts("kda_layers")?, linear.counts("full_attn_layers")?);
    let mut listed = [kda.as_slice(), &mla].concat();
    listed.sort_unstable();
    if !listed.into_iter().eq(1..=layers) {
        let problem =
            format!("and `full_attn_layers` must together list layers 1 to {layers} (`num_hidden_layers`) once each");
        return Err(linear.complain("kda_layers", problem));
    }
    Ok((1..=layers).map(|layer| kda.contains(&layer)).collect())
}

/// The fields of the released K3 that we read, for planning before anything is downloaded.
pub fn k3_config() -> Result<Config> {
    released_config("kimi_k3", "null")
}

/// The same for K3.1 Pro.
pub fn k31_config() -> Result<Config> {
    let index = format!(
        r#"{{"dsa_layers": {:?}, "index_topk": 2048, "index_num_heads": 32, "index_head_dim": 128,
        "index_k_norm_type": "layernorm", "index_rope_dim": 0, "index_topk_freq": 1}}"#,
        released_layers().0
    );
    released_config("kimi_k31", &index)
}

/// Those with latent attention and those with KDA, from 1.
fn released_layers() -> (Vec<usize>, Vec<usize>) {
    (1..=93).partition(|layer| layer % 4 == 0 || *layer == 93)
}

fn released_config(model_type: &str, index: &str) -> Result<Config> {
    let (mla, kda) = released_layers();
    let json = format!(
        r#"{{"model_type": "{model_type}", "text_config": {{"dsa_config": {index},
        "num_hidden_layers": 93, "hidden_size": 7168, "vocab_size": 163840, "max_position_embeddings": 1048576,
        "rms_norm_eps": 1e-5, "attn_res_block_size": 12, "first_k_dense_replace": 1, "intermediate_size": 33792,
        "hidden_act": "situ", "activation_situ_beta": 4, "activation_situ_linear_beta": 25,
        "linear_attn_config": {{"kda_layers": {kda:?}, "full_attn_layers": {mla:?}, "num_heads": 96, "head_dim": 128,
            "short_conv_kernel_size": 4, "gate_lower_bound": -5, "use_full_rank_gate": true}},
        "num_attention_heads": 96, "num_key_value_heads": 96, "q_lora_rank": 1536, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "mla_use_nope": true, "mla_use_output_gate": true,
        "num_experts": 896, "num_experts_per_token": 16, "num_shared_experts": 2, "routed_scaling_factor": 1,
        "routed_expert_hidden_size": 3584, "moe_intermediate_size": 3072, "moe_router_activation_func": "sigmoid",
        "latent_moe_use_norm": true, "moe_renormalize": true,
        "quantization_config": {{"format": "mxfp4-pack-quantized"}}}}}}"#
    );
    Config::parse("Kimi K3's config".into(), json.as_bytes())
}
