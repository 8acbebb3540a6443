//! The vision tower's dimensions, and the switches that it must have.

use deltafin_storage::{Config, StorageError};

const MAX_BLOCKS: usize = 4096;
const MAX_PATCH: usize = 256;
const MAX_WIDTH: usize = 1 << 16;
const MAX_TABLE_SIDE: usize = 1024;

const SWITCHES: [(&str, &str); 8] = [
    ("merge_type", "sd2_tpool"),
    ("mm_projector_type", "patchmergerv2"),
    ("norm_type", "rmsnorm"),
    ("mlp_type", "mlp2"),
    ("pos_emb_type", "divided_fixed"),
    ("pos_emb_interpolation_mode", "bilinear"),
    ("activation_func", "gelu_pytorch_tanh"),
    ("projector_hidden_act", "gelu"),
];

#[derive(Clone, Copy)]
pub struct Dims {
    /// Pixels on a side.
    pub patch: usize,
    pub blocks: usize,
    pub width: usize,
    pub heads: usize,
    pub head_width: usize,
    pub inner: usize,
    /// The rows and columns of the table of positions.
    pub table: [usize; 2],
    /// The text model's width.
    pub hidden: usize,
    pub projector_epsilon: f32,
}

impl Dims {
    pub fn read(vision: &Config, hidden: usize) -> Result<Self, StorageError> {
        for (switch, implemented) in SWITCHES {
            vision.require(switch, implemented)?;
        }
        for bias in ["attn_bias", "linear_bias", "patch_embed_proj_bias"] {
            vision.require(bias, false)?;
        }
        vision.require("merge_kernel_size", vec![2, 2])?;
        vision.require("text_hidden_size", hidden)?;
        let width = vision.within("vt_hidden_size", 1, MAX_WIDTH)?;
        vision.require("mm_hidden_size", width)?;
        let heads = vision.size("vt_num_attention_heads")?;
        let all_heads = vision.within("qkv_hidden_size", 1, MAX_WIDTH)?;
        if !all_heads.is_multiple_of(4 * heads) {
            let problem = format!("is {all_heads}, which doesn't give each of {heads} heads a multiple of 4");
            return Err(vision.complain("qkv_hidden_size", problem));
        }
        let side = |name| vision.within(name, 1, MAX_TABLE_SIDE);
        Ok(Self {
            patch: vision.within("patch_size", 1, MAX_PATCH)?,
            blocks: vision.within("vt_num_hidden_layers", 1, MAX_BLOCKS)?,
            width,
            heads,
            head_width: all_heads / heads,
            inner: vision.within("vt_intermediate_size", 1, MAX_WIDTH)?,
            table: [side("init_pos_emb_height")?, side("init_pos_emb_width")?],
            hidden,
            projector_epsilon: vision.positive("projector_ln_eps")? as f32,
        })
    }

    pub fn all_heads(&self) -> usize {
        self.heads * self.head_width
    }

    pub fn patch_values(&self) -> usize {
        3 * self.patch * self.patch
    }
}
