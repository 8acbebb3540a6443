//! Following a JPEG's markers. The decoder would fill in a file that is cut short with grey, and not say so.

const START_OF_SCAN: u8 = 0xda;
const END_OF_IMAGE: u8 = 0xd9;

/// The number of its scans, if the image has an end. Phones put further images and video after that.
pub fn scans(mut file: &[u8]) -> Option<usize> {
    let mut scans = 0;
    loop {
        file = &file[file.iter().position(|&byte| byte == 0xff)? + 1..];
        match *file.first()? {
            END_OF_IMAGE => return Some(scans),
            // Data, padding, and the markers that have no length.
            0x00 | 0xff | 0x01 | 0xd0..=0xd8 => {}
            marker => {
                scans += usize::from(marker == START_OF_SCAN);
                let len = u16::from_be_bytes(*file[1..].first_chunk()?);
                file = file.get(1 + usize::from(len)..)?;
            }
        }
    }
}
