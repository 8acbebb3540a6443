//! The dimensions of a standard decoder.

use std::f64::consts::TAU;

use deltafin_kernels::Rotation;
use deltafin_storage::{Config, StorageError};

type Result<T> = std::result::Result<T, StorageError>;

const MAX_LAYERS: usize = 4096;
const MAX_HEAD_WIDTH: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    /// Routed experts, and constant factors.
    GraniteMoe,
    Llama,
    /// Llama with a norm on each head's query and key.
    Qwen3,
    /// Qwen3 with routed experts.
    Qwen3Moe,
}

pub struct Routing {
    pub experts: usize,
    pub per_row: usize,
    pub inner: usize,
    /// Whether the chosen experts' weights sum to one. If not, they keep their shares of a softmax over all.
    pub renormalises: bool,
    /// Those that have an ordinary MLP instead.
    pub dense_layers: Vec<usize>,
}

pub struct Factors {
    pub embedding: f32,
    pub scores: f32,
    pub residual: f32,
    pub logits: f32,
}

pub struct Dims {
    pub family: Family,
    pub layers: usize,
    pub hidden: usize,
    pub inner: usize,
    pub vocab: usize,
    pub max_context: usize,
    pub heads: usize,
    /// Heads of keys and values.
    pub groups: usize,
    pub head_width: usize,
    pub normed_heads: bool,
    pub epsilon: f32,
    pub rotation: Rotation,
    pub tied_head: bool,
    pub routing: Option<Routing>,
    pub factors: Factors,
}

impl Dims {
    pub fn read(config: &Config, family: Family) -> Result<Self> {
        config.require_if_set("hidden_act", "silu")?;
        for switch in ["attention_bias", "mlp_bias", "use_sliding_window", "rope_interleaved"] {
            config.require_if_set(switch, false)?;
        }
        config.require_unset("quantization_config")?;

        let (hidden, heads) = (config.size("hidden_size")?, config.size("num_attention_heads")?);
        let groups = if config.has("num_key_value_heads") { config.size("num_key_value_heads")? } else { heads };
        if !heads.is_multiple_of(groups) {
            return Err(
                config.complain("num_key_value_heads", format_args!("is {groups}, which doesn't divide {heads} heads"))
            );
        }
        let head_width = if config.has("head_dim") { config.size("head_dim")? } else { hidden / heads };
        if !(2..=MAX_HEAD_WIDTH).contains(&head_width) || !head_width.is_multiple_of(2) {
            let problem = format!("comes to {head_width}, but must be even and from 2 to {MAX_HEAD_WIDTH}");
            return Err(config.complain("head_dim", problem));
        }
        let plain = Factors { embedding: 1.0, scores: 1.0 / (head_width as f32).sqrt(), residual: 1.0, logits: 1.0 };
        let is_granite = family == Family::GraniteMoe;
        let layers = config.within("num_hidden_layers", 1, MAX_LAYERS)?;
        Ok(Self {
            family,
            layers,
            hidden,
            inner: config.size("intermediate_size")?,
            vocab: config.size("vocab_size")?,
            max_context: config.size("max_position_embeddings")?,
            heads,
            groups,
            head_width,
            normed_heads: matches!(family, Family::Qwen3 | Family::Qwen3Moe),
            epsilon: config.positive("rms_norm_eps")? as f32,
            rotation: rotation(config, head_width)?,
            tied_head: config.flag("tie_word_embeddings")?,
            routing: match family {
                Family::GraniteMoe => Some(granite_routing(config)?),
                Family::Qwen3Moe => Some(qwen_routing(config, layers)?),
                Family::Llama | Family::Qwen3 => None,
            },
            factors: if is_granite { granite_factors(config)? } else { plain },
        })
    }
}

fn granite_routing(config: &Config) -> Result<Routing> {
    let experts = config.size("num_local_experts")?;
    let per_row = config.within("num_experts_per_tok", 1, experts)?;
    let inner = config.size("intermediate_size")?;
    Ok(Routing { experts, per_row, inner, renormalises: true, dense_layers: Vec::new() })
}

fn qwen_routing(config: &Config, layers: usize) -> Result<Routing> {
    // Newer versions of transformers save the second name.
    let experts = config.size(if config.has("num_local_experts") { "num_local_experts" } else { "num_experts" })?;
    let step = if config.has("decoder_sparse_step") { config.size("decoder_sparse_step")? } else { 1 };
    let listed = if config.has("mlp_only_layers") { config.counts("mlp_only_layers")? } else { Vec::new() };
    Ok(Routing {
        experts,
        per_row: config.within("num_experts_per_tok", 1, experts)?,
        inner: config.size("moe_intermediate_size")?,
        renormalises: config.flag("norm_topk_prob")?,
        dense_layers: (0..layers).filter(|layer| listed.contains(layer) || !(layer + 1).is_multiple_of(step)).collect(),
    })
}

fn granite_factors(config: &Config) -> Result<Factors> {
    Ok(Factors {
        embedding: config.number("embedding_multiplier")? as f32,
        scores: config.number("attention_multiplier")? as f32,
        residual: config.number("residual_multiplier")? as f32,
        logits: (1.0 / config.positive("logits_scaling")?) as f32,
    })
}

/// Newer versions of transformers save the base and the scaling in one section.
fn rotation(config: &Config, width: usize) -> Result<Rotation> {
    let name = ["rope_parameters", "rope_scaling"].into_iter().find(|name| config.has(name));
    let section = name.map(|name| config.section(name)).transpose()?;
    let theta = section.as_ref().filter(|rope| rope.has("rope_theta")).unwrap_or(config).positive("rope_theta")?;
    let mut rotation = Rotation::new(theta, width);
    let Some(rope) = section else { return Ok(rotation) };
    rope.require_if_set("type", "default")?;
    match if rope.has("rope_type") { rope.text("rope_type")? } else { "default" } {
        "default" => {}
        "llama3" => slow_long_waves(&rope, &mut rotation)?,
        other => return Err(rope.complain("rope_type", format_args!("is {other:?}, which is not implemented"))),
    }
    Ok(rotation)
}

/// Llama 3 slows the pairs that turned few times in the context that it was first trained on.
fn slow_long_waves(rope: &Config, rotation: &mut Rotation) -> Result<()> {
    let (factor, context) = (rope.positive("factor")?, rope.positive("original_max_position_embeddings")?);
    let (few, many) = (rope.positive("low_freq_factor")?, rope.positive("high_freq_factor")?);
    if many <= few {
        return Err(rope.complain("high_freq_factor", "must be above `low_freq_factor`"));
    }
    for frequency in &mut rotation.frequencies {
        let kept = ((*frequency * context / TAU - few) / (many - few)).clamp(0.0, 1.0);
        *frequency *= kept + (1.0 - kept) / factor;
    }
    Ok(())
}
