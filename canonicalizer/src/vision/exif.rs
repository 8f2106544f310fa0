//! The EXIF orientation alone. General readers parse every tag, and a small file's tags can all
//! point at the same large value.

const ORIENTATION: usize = 0x0112;
const MARK: &[u8] = b"Exif\0\0";

/// Whether showing the image upright takes a quarter turn.
pub fn swaps_sides(file: &[u8]) -> bool {
    let block = match file.first() {
        Some(0xFF) => in_jpeg(file),
        Some(0x89) => in_png(file),
        Some(b'R') => in_webp(file),
        _ => None,
    };
    let tiff = block.map(|block| block.strip_prefix(MARK).unwrap_or(block));
    matches!(tiff.and_then(orientation), Some(5..=8))
}

fn in_jpeg(file: &[u8]) -> Option<&[u8]> {
    let mut rest = file.get(2..)?;
    loop {
        match rest {
            // The pixels begin.
            [0xFF, 0xDA, ..] => return None,
            [0xFF, 0xE1, _, _, body @ ..] if body.starts_with(MARK) => return Some(body),
            [0xFF, ..] => rest = rest.get(2 + number(rest, 2, 2, true)?..)?,
            _ => return None,
        }
    }
}

fn in_png(file: &[u8]) -> Option<&[u8]> {
    let mut rest = file.get(8..)?;
    while rest.get(4..8)? != b"eXIf" {
        rest = rest.get(number(rest, 0, 4, true)?..)?.get(12..)?;
    }
    rest.get(8..)
}

fn in_webp(file: &[u8]) -> Option<&[u8]> {
    let mut rest = file.get(12..)?;
    while rest.get(..4)? != b"EXIF" {
        let length = number(rest, 4, 4, false)?;
        rest = rest.get(length..)?.get(8 + length % 2..)?;
    }
    rest.get(8..)
}

fn orientation(tiff: &[u8]) -> Option<usize> {
    let big = tiff.starts_with(b"MM");
    let directory = tiff.get(number(tiff, 4, 4, big)?..)?;
    let mut entries = directory.get(2..)?.chunks_exact(12).take(number(directory, 0, 2, big)?);
    let entry = entries.find(|entry| number(entry, 0, 2, big) == Some(ORIENTATION))?;
    let is_long = number(entry, 2, 2, big) == Some(4);
    number(entry, 8, if is_long { 4 } else { 2 }, big)
}

fn number(bytes: &[u8], at: usize, length: usize, big_endian: bool) -> Option<usize> {
    let bytes = bytes.get(at..at + length)?.iter();
    let push = |number, &byte| number << 8 | usize::from(byte);
    Some(if big_endian { bytes.fold(0, push) } else { bytes.rfold(0, push) })
}
