//! The memory in which a request's images are checked.

use deltafin_text::Image;

use crate::app::App;
use crate::error::ApiError;

/// Copies of a file that are held while it is decoded: in the body, parsed, stored, and as bytes.
const FILE_COPIES: u64 = 5;
/// The memory plan gives little more than this, whatever its budget.
const LARGEST_POOL: usize = 576 << 20;

/// Decoding takes far more than a body's size says, so such a body is parsed alone.
pub fn may_have_images(app: &App, text: &str) -> bool {
    app.served.codec.patch_size().is_ok() && text.contains("base64")
}

/// Goes by their headers. They are decoded one at a time.
pub fn check_memory(app: &App, images: &[Image]) -> Result<(), ApiError> {
    let files: usize = images.iter().map(Image::file_bytes).sum();
    let room = (app.allowance.parsing.bytes as u64).saturating_sub(FILE_COPIES * files as u64);
    let Some(image) = images.iter().find(|image| image.decoding_bytes() > room) else { return Ok(()) };
    let [needed, allowed] = [image.decoding_bytes().div_ceil(1 << 20), room >> 20];
    let raise = if app.allowance.parsing.bytes < LARGEST_POOL { ", or raise --memory" } else { "" };
    let problem =
        format!("decoding it would take {needed} MiB, where the server has {allowed} MiB; scale it down{raise}");
    Err(image.refuse_size(&problem).into())
}
