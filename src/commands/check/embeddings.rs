//! Compares a server's dump of its vision embeddings with the reference's.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use half::{bf16, f16};
use plumbline_verdict::report::{Finding, SideBySide, Stage};
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

/// Far above what bf16 does to a tower, and far below what a wrong image does.
const LARGEST_RELATIVE_ERROR: f64 = 0.2;
const MAX_FILE_BYTES: u64 = 4 << 30;
const VALUES_SHOWN: usize = 4;

/// One tensor of a file, as rows.
pub struct Matrix {
    width: usize,
    values: Vec<f32>,
}

/// Reads a file's tensors in the order of their names, leaving out any deep stack.
pub fn read(path: &Path) -> Result<Vec<Matrix>> {
    let read = || {
        ensure!(path.metadata()?.len() <= MAX_FILE_BYTES, "it is larger than 4 GiB");
        let bytes = std::fs::read(path)?;
        let mut tensors =
            SafeTensors::deserialize(&bytes).context("it is not a safetensors file")?.tensors();
        tensors.retain(|(name, _)| !name.contains("deepstack"));
        // So that image_10 comes after image_9.
        tensors.sort_by_key(|(name, _)| (name.len(), name.clone()));
        let matrices = tensors.iter().map(|(name, tensor)| {
            let halves = tensor.data().as_chunks().0.iter().copied();
            let values = match tensor.dtype() {
                Dtype::F32 => {
                    tensor.data().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
                }
                Dtype::BF16 => halves.map(|bytes| bf16::from_le_bytes(bytes).to_f32()).collect(),
                Dtype::F16 => halves.map(|bytes| f16::from_le_bytes(bytes).to_f32()).collect(),
                other => bail!("{name:?} is {other:?}, and not fp32, bf16 or fp16"),
            };
            Ok(Matrix { width: tensor.shape().last().copied().unwrap_or(1).max(1), values })
        });
        matrices.collect::<Result<Vec<_>>>()
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// The reference's embeddings for each image of a request or an incident, by way of `score`.
pub fn of_reference(mut score: Command, request: &str) -> Result<Vec<Matrix>> {
    let file: Value = serde_json::from_str(request)?;
    let request = file.get("request").filter(|_| file.get("messages").is_none()).unwrap_or(&file);
    let output = tempfile::NamedTempFile::new()?;
    score.arg("--embeddings").arg(output.path()).arg("-").env("PLUMBLINE_LOG", "error");
    let mut child = score.stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?;
    // If it stops early, its exit code says so.
    let _ = child.stdin.take().map(|mut input| writeln!(input, "{request}"));
    ensure!(child.wait()?.success(), "the reference could not embed the request's images");
    let images = read(output.path())?;
    ensure!(!images.is_empty(), "--vision-embeddings needs a request with images");
    Ok(images)
}

/// A finding, or else a note. The dump may be cut into tensors in any way.
pub fn compare(ours: &[Matrix], theirs: &[Matrix]) -> Result<String, Box<Finding>> {
    let mut finding = Box::new(Finding::default());
    (finding.kind, finding.request, finding.requests_affected) =
        (Stage::Vision, "request".into(), 1);
    finding.reproduce =
        "plumbline score --model MODEL --embeddings ours.safetensors request.jsonl".into();
    let width = ours.first().map_or(1, |image| image.width);
    let count = |matrices: &[Matrix]| {
        matrices.iter().map(|matrix| matrix.values.len() / matrix.width).sum::<usize>()
    };
    // vLLM puts the deep stack's columns after the embeddings'.
    if count(theirs) != count(ours) || theirs.iter().any(|matrix| matrix.width % width != 0) {
        let widths = theirs.first().map_or(0, |matrix| matrix.width);
        finding.summary = format!(
            "The dump has {} rows of {widths} values, and the reference {} of {width}.",
            count(theirs),
            count(ours)
        );
        finding.cause =
            "The server sizes images in another way, or the dump is from before the merger.".into();
        return Err(finding);
    }

    let mut their_rows = theirs.iter().flat_map(|matrix| matrix.values.chunks(matrix.width));
    let (mut largest, mut first_row) = (0.0f64, 0);
    for (number, image) in ours.iter().enumerate() {
        let pairs: Vec<_> = image.values.chunks(width).zip(&mut their_rows).collect();
        let error = relative_error(&pairs);
        if error > LARGEST_RELATIVE_ERROR {
            let row = pairs
                .chunks(1)
                .position(|pair| relative_error(pair) > LARGEST_RELATIVE_ERROR)
                .unwrap_or(0);
            let values =
                pairs.get(row).into_iter().flat_map(|(ours, theirs)| ours.iter().zip(*theirs));
            let side_by_side = |(at, (ours, theirs))| SideBySide {
                at: format!("[{at}]"),
                reference: format!("{ours:.4}"),
                backend: format!("{theirs:.4}"),
            };
            finding.tokens = values.enumerate().take(VALUES_SHOWN).map(side_by_side).collect();
            finding.position = Some(first_row + row);
            finding.summary = format!(
                "The embeddings of image {number} are off by {:.0}%, from its token {row} on.",
                error * 100.0
            );
            finding.cause = "The server preprocesses the image in another way, orders its patches otherwise, or has a faulty vision tower.".into();
            return Err(finding);
        }
        (largest, first_row) = (largest.max(error), first_row + pairs.len());
    }
    Ok(format!(
        "The vision embeddings agree with the reference's to within {:.1}%.",
        largest * 100.0
    ))
}

/// Infinite for NaN.
fn relative_error(pairs: &[(&[f32], &[f32])]) -> f64 {
    let values = || pairs.iter().flat_map(|(ours, theirs)| ours.iter().zip(*theirs));
    let difference: f64 = values().map(|(ours, theirs)| f64::from(ours - theirs).powi(2)).sum();
    let size: f64 = values().map(|(&ours, _)| f64::from(ours).powi(2)).sum();
    if difference.is_nan() {
        f64::INFINITY
    } else {
        (difference / size.max(f64::MIN_POSITIVE)).sqrt()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matrix(width: usize, values: &[f32]) -> Matrix {
        Matrix { width, values: values.to_vec() }
    }

    #[test]
    fn a_dump_is_compared_however_it_is_cut() {
        let ours = [matrix(2, &[1.0, 2.0]), matrix(2, &[3.0, 4.0, 5.0, -6.0])];
        let with_deep_stack =
            matrix(4, &[1.0, 2.01, 9.0, 9.0, 3.0, 4.0, 9.0, 9.0, 5.0, -6.0, 9.0, 9.0]);
        assert!(compare(&ours, &[with_deep_stack]).unwrap().contains("0.4%"));

        for last in [6.0, f32::NAN] {
            let finding =
                compare(&ours, &[matrix(2, &[1.0, 2.0, 3.0, 4.0, 5.0, last])]).unwrap_err();
            assert!(
                finding.position == Some(2) && finding.summary.contains("image 1"),
                "{finding:?}"
            );
        }
        assert!(compare(&ours, &[matrix(2, &[1.0, 2.0])]).unwrap_err().summary.contains("1 rows"));
    }
}
