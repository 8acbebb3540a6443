//! Image parts, as the three APIs spell them. An image comes in the request itself, or not at all.

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};

use super::field::Field;
use crate::ChatError;
use crate::image::ImageFile;
use crate::json::Json;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// `None` for a part of another type.
pub fn read(part: &Field) -> Result<Option<ImageFile>, ChatError> {
    let source = match part.member("type")?.optional_text()? {
        Some("image_url" | "input_image") => part.member("image_url")?,
        Some("image") => part.member("source")?,
        _ => return Ok(None),
    };
    let bytes = match source.value {
        Json::String(_) => of_url(&source)?,
        _ if source.has("data") => {
            let data = source.member("data")?;
            decode(&data, data.text()?)?
        }
        _ => of_url(&source.member("url")?)?,
    };
    Ok(Some(ImageFile { path: part.path.clone(), bytes: bytes.into() }))
}

fn of_url(url: &Field) -> Result<Vec<u8>, ChatError> {
    let is_data = |head: &str| {
        let head = head.to_ascii_lowercase();
        head.starts_with("data:") && head.ends_with(";base64")
    };
    match url.text()?.split_once(',') {
        Some((head, data)) if is_data(head) => decode(url, data),
        _ => {
            Err(url.refuse("must be a URL such as `data:image/png;base64,…`, as no URL is fetched and no file opened"))
        }
    }
}

/// Many encoders break their lines.
fn decode(field: &Field, text: &str) -> Result<Vec<u8>, ChatError> {
    let unbroken = String::from_iter(text.split_ascii_whitespace());
    BASE64.decode(unbroken).map_err(|cause| field.refuse(format_args!("is not valid base64: {cause}")))
}
