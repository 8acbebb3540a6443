//! Images against Pillow's pixels.

use std::path::{Path, PathBuf};

use deltafin_text::{Chat, ChatError, Codec, Image};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

const PATCH: usize = 14;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures").join(name)
}

fn read(name: &str) -> Vec<u8> {
    std::fs::read(fixture(name)).unwrap()
}

fn golden(name: &str) -> Value {
    serde_json::from_slice(&read(name)).unwrap()
}

fn image(codec: &Codec, file: Vec<u8>) -> Result<Image, ChatError> {
    let chat = Chat::user_with_images("", vec![("file".into(), file)]);
    Ok(codec.render_with_outline(&chat, usize::MAX)?.1.images()[0].clone())
}

fn all_files() -> Vec<(String, Value)> {
    let goldens = ["vision-tiny.golden.json", "image-kinds.golden.json"].map(golden);
    goldens.iter().flat_map(|golden| golden["images"].as_object().unwrap().clone()).collect()
}

/// vision-tiny's, with other settings.
fn codec_with(changes: Value) -> Codec {
    let folder = tempfile::tempdir().unwrap();
    for name in ["tiktoken.model", "tokenizer_config.json"] {
        std::fs::write(folder.path().join(name), read(&format!("vision-tiny/{name}"))).unwrap();
    }
    let mut config = golden("vision-tiny/preprocessor_config.json");
    config["media_proc_cfg"].as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    std::fs::write(folder.path().join("preprocessor_config.json"), format!("\u{feff}{config}\r\n")).unwrap();
    Codec::open(folder.path()).unwrap()
}

/// The padded RGB bytes, from the patches' values.
fn padded_bytes(image: &Image) -> Vec<u8> {
    let ([rows, cols], pixels) = (image.grid(), image.pixels().unwrap());
    let mut bytes = vec![0; 3 * rows * cols * PATCH * PATCH];
    for (row, col) in (0..rows).flat_map(|row| (0..cols).map(move |col| (row, col))) {
        let mut values = Vec::new();
        pixels.patch([row, col], &mut values);
        for (at, value) in values.into_iter().enumerate() {
            let (channel, y, x) = (at / (PATCH * PATCH), row * PATCH + at / PATCH % PATCH, col * PATCH + at % PATCH);
            bytes[3 * (y * cols * PATCH + x) + channel] = ((value + 1.0) * 127.5).round() as u8;
        }
    }
    bytes
}

/// A GIF that has a size, and one pixel.
fn gif_of_size(width: u64, height: u64) -> Vec<u8> {
    let [width, height] = [width, height].map(|side| (side as u16).to_le_bytes());
    let rest = b"\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\x01\0\x01\0\0\x02\x02D\x01\0;";
    [&b"GIF89a"[..], &width, &height, rest].concat()
}

#[test]
fn every_kind_of_file_gives_pillows_pixels() {
    let codec = codec_with(json!({}));
    let is_wrong = |(name, expected): &(String, Value)| {
        let image = image(&codec, read(name)).unwrap();
        let hash: String = Sha256::digest(padded_bytes(&image)).iter().map(|byte| format!("{byte:02x}")).collect();
        expected["tokens"] != image.rows.len() || expected["pixels_sha256"] != hash
    };
    assert_eq!(Vec::from_iter(all_files().into_iter().filter(is_wrong).map(|(name, _)| name)), [""; 0]);
}

#[test]
fn real_sizes_give_their_tokens() {
    let codec = codec_with(json!({"in_patch_limit": 65536, "patch_limit_on_one_side": 512}));
    for case in golden("vision-tiny.golden.json")["real_sizes"].as_array().unwrap() {
        let [width, height] = [0, 1].map(|axis| case["size"][axis].as_u64().unwrap());
        let image = image(&codec, gif_of_size(width, height)).unwrap();
        let grid = [1, 0].map(|axis| case["resized"][axis].as_u64().unwrap().div_ceil(28) as usize * 2);
        assert_eq!((image.grid(), json!(image.tokens())), (grid, case["tokens"].clone()), "{case}");
    }
    let refusal = image(&codec, gif_of_size(10_001, 10_000)).unwrap_err().message;
    assert!(refusal.contains("10001 x 10000 pixels, and the limits are 100000000"), "{refusal}");
}

#[test]
fn a_digest_follows_the_pixels_and_the_settings_and_not_the_file() {
    let digest = |codec: &Codec, name: &str| image(codec, read(name)).unwrap().digest().unwrap();
    let (codec, other) = (codec_with(json!({})), codec_with(json!({"image_mean": [0.5, 0.5, 0.4]})));
    let plain = digest(&codec, "vision-images/plain.png");
    assert_eq!(plain, digest(&codec, "vision-images/plain.png"));
    assert_ne!(plain, digest(&codec, "vision-images/twin.png"));
    assert_ne!(plain, digest(&other, "vision-images/plain.png"));
    assert_eq!(digest(&codec, "image-kinds/animated.png"), digest(&codec, "image-kinds/animated.webp"));
}

#[test]
fn a_file_that_is_cut_short_is_refused_and_no_damage_panics() {
    let (codec, mut random) = (codec_with(json!({})), fastrand::Rng::with_seed(1));
    let codec = codec.with_room_for_images(1000, 20 << 20);
    for (name, _) in all_files() {
        let file = read(&name);
        let pixels = |file: Vec<u8>| image(&codec, file).and_then(|image| image.pixels());
        let refusal = pixels(file[..file.len() / 4].to_vec()).err().unwrap_or_else(|| panic!("{name} was taken"));
        assert!(refusal.message.contains("`file` is a damaged"), "{name}: {refusal}");
        for _ in 0..12 {
            let (mut damaged, reach) = (file.clone(), [64, 700, file.len()][random.usize(..3)].min(file.len()));
            damaged[random.usize(..reach)] = random.u8(..);
            pixels(damaged).ok();
        }
    }
}

#[test]
fn settings_that_are_not_implemented_refuse_images_and_leave_text_alone() {
    for (field, value) in [
        ("merge_kernel_size", json!(3)),
        ("fixed_output_tokens", json!(9)),
        ("transparent_bg_fill_stage", json!("before")),
    ] {
        let codec = codec_with(json!({field: value}));
        assert!(image(&codec, read("vision-images/dot.png")).unwrap_err().message.contains(field));
        assert!(codec.render(&Chat::user("Hi")).is_ok());
    }
    let chat = Chat::user_with_images("Hi", vec![("dot".into(), read("vision-images/dot.png"))]);
    assert_eq!(codec_with(json!({})).render(&chat).unwrap_err().param, "dot");
}
