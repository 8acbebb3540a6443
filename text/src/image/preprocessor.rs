//! How a model wants its images: `preprocessor_config.json`.

use std::collections::HashMap;
use std::num::{NonZeroU8, NonZeroU16, NonZeroU32};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use serde::Deserialize;

use crate::{ChatError, TextError, Tokenizer, files};

const MARKERS: [&str; 4] = ["<|media_begin|>", "<|media_content|>", "<|media_pad|>", "<|media_end|>"];
const MOST_KNOWN_FILES: usize = 4096;

#[derive(Deserialize)]
struct File {
    media_proc_cfg: Settings,
}

#[derive(Debug, Deserialize)]
struct Settings {
    patch_size: NonZeroU8,
    in_patch_limit: NonZeroU32,
    patch_limit_on_one_side: NonZeroU16,
    image_mean: [f64; 3],
    image_std: [f64; 3],
    merge_kernel_size: u32,
    fixed_output_tokens: Option<u32>,
    transparent_bg_fill_stage: String,
    transparent_bg_config: Background,
}

#[derive(Debug, Deserialize)]
struct Background {
    pattern: String,
    chessboard_square_size: NonZeroU32,
    chessboard_square_on_top_left: bool,
    chessboard_white_value: u8,
    chessboard_gray_value: u8,
}

/// The most that there is memory for: an image's tokens, and the bytes in which it is prepared.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub tokens: usize,
    pub bytes: u64,
}

#[derive(Debug)]
pub struct Preprocessor {
    settings: Settings,
    pub markers: [u32; 4],
    /// By the hash of the file. Clients send all of a conversation's images with every turn.
    digests: Mutex<HashMap<blake3::Hash, [u8; 32]>>,
}

impl Settings {
    /// The first field that has a value which is not implemented, and what it must be.
    fn unimplemented(&self) -> Option<(&'static str, &'static str)> {
        let fields = [
            ("merge_kernel_size", "2", self.merge_kernel_size == 2),
            ("fixed_output_tokens", "null", self.fixed_output_tokens.is_none()),
            ("transparent_bg_fill_stage", "after_resize", self.transparent_bg_fill_stage == "after_resize"),
            ("transparent_bg_config.pattern", "chessboard", self.transparent_bg_config.pattern == "chessboard"),
            ("image_std", "above zero", self.image_std.iter().all(|&deviation| deviation > 0.0)),
        ];
        fields.into_iter().find(|(.., holds)| !holds).map(|(field, wanted, _)| (field, wanted))
    }
}

impl Preprocessor {
    pub fn open(folder: &Path, tokenizer: &Tokenizer) -> Result<Self, TextError> {
        let path = folder.join("preprocessor_config.json");
        let settings = files::read_json::<File>(&path)?.media_proc_cfg;
        if let Some((field, wanted)) = settings.unimplemented() {
            return Err(TextError::file(&path, format_args!("`media_proc_cfg.{field}` must be {wanted}")));
        }
        let mut markers = [0; 4];
        for (id, name) in markers.iter_mut().zip(MARKERS) {
            let missing = || TextError::file(&folder.join("tokenizer_config.json"), format_args!("it lacks {name}"));
            *id = tokenizer.special_id(name).ok_or_else(missing)?;
        }
        Ok(Self { settings, markers, digests: Mutex::default() })
    }

    pub fn patch(&self) -> usize {
        self.settings.patch_size.get().into()
    }

    /// The width and the height to shrink an image to.
    pub fn fit(&self, [width, height]: [usize; 2]) -> [usize; 2] {
        let side = usize::from(self.settings.patch_limit_on_one_side.get()) * self.patch();
        let patches = (width / self.patch()).max(1) * (height / self.patch()).max(1);
        let by_area = (f64::from(self.settings.in_patch_limit.get()) / patches as f64).sqrt();
        let scale = by_area.min(side as f64 / width as f64).min(side as f64 / height as f64).min(1.0);
        [width, height].map(|len| ((len as f64 * scale) as usize).clamp(1, side))
    }

    /// The grey of the square behind a pixel.
    pub fn background(&self, x: usize, y: usize) -> u8 {
        let board = &self.settings.transparent_bg_config;
        let side = board.chessboard_square_size.get() as usize;
        let is_white = (x / side + y / side).is_multiple_of(2) == board.chessboard_square_on_top_left;
        if is_white { board.chessboard_white_value } else { board.chessboard_gray_value }
    }

    /// What each byte of each channel becomes.
    pub fn values(&self) -> [[f32; 256]; 3] {
        let Settings { image_mean, image_std, .. } = self.settings;
        let value = |channel: usize, byte: usize| (byte as f64 / 255.0 - image_mean[channel]) / image_std[channel];
        std::array::from_fn(|channel| std::array::from_fn(|byte| value(channel, byte) as f32))
    }

    /// Of the settings and of what `hash_pixels` adds, which is called only for a new file.
    pub fn digest(
        &self,
        file: &[u8],
        hash_pixels: impl FnOnce(&mut blake3::Hasher) -> Result<(), ChatError>,
    ) -> Result<[u8; 32], ChatError> {
        let digests = || self.digests.lock().unwrap_or_else(PoisonError::into_inner);
        let key = blake3::hash(file);
        if let Some(&known) = digests().get(&key) {
            return Ok(known);
        }
        let mut hasher = blake3::Hasher::new_derive_key("deltafin image 1");
        self.hash_settings(&mut hasher);
        hash_pixels(&mut hasher)?;
        let mut digests = digests();
        if digests.len() == MOST_KNOWN_FILES {
            digests.clear();
        }
        Ok(*digests.entry(key).or_insert(hasher.finalize().into()))
    }

    /// Saved states are named after the result, so it must not depend on how this file spells them.
    fn hash_settings(&self, hasher: &mut blake3::Hasher) {
        let Settings { patch_size, in_patch_limit, patch_limit_on_one_side, image_mean, image_std, .. } = self.settings;
        let board = &self.settings.transparent_bg_config;
        let (square, first) = (board.chessboard_square_size, board.chessboard_square_on_top_left);
        let greys = [board.chessboard_white_value, board.chessboard_gray_value];
        let all = (patch_size, in_patch_limit, patch_limit_on_one_side, image_mean, image_std, square, first, greys);
        hasher.update(serde_json::json!(all).to_string().as_bytes());
    }
}
