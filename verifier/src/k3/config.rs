//! K3's dimensions, and the switches that it must have.

use deltafin_kernels::{Activation, LatentHeads, MXFP4_GROUP};
use deltafin_storage::{Config, StorageError};

type Result<T> = std::result::Result<T, StorageError>;

const MAX_LAYERS: usize = 4096;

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
    pub moe: MoeDims,
}

impl Dims {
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
pub fn released_config() -> Result<Config> {
    let (mla, kda): (Vec<usize>, Vec<usize>) = (1..=93).partition(|layer| layer % 4 == 0 || *layer == 93);
    let json = format!(
        r#"{{"model_type": "kimi_k3", "text_config": {{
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
