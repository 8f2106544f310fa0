//! The canonical form of a request.

/// The canonical form of one request.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Prompt {
    /// The text before placeholders expand.
    pub text: String,
    /// Expanded where every size is known, else the same as `unexpanded_ids`.
    pub token_ids: Vec<u32>,
    /// With one placeholder per item: what trtllm-serve takes beside images.
    pub unexpanded_ids: Vec<u32>,
    /// One for each image, in order. Empty if the model's image token is unknown.
    pub placeholders: Vec<Placeholder>,
    /// One for each expanded placeholder if the model uses M-RoPE, else empty.
    pub grids: Vec<Grid>,
    /// The number of images, videos and audio clips in the request.
    pub media: usize,
    /// False if some item's size is unknown.
    pub expanded: bool,
    /// `token_ids` takes images as stored. These are the ids if they are first turned as their
    /// EXIF orientation says, where that makes a difference.
    pub exif_alternative: Option<Vec<u32>>,
}

/// Where one image lies in [`Prompt::token_ids`]: from its first pad token to its last, with any
/// tokens that part its tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Placeholder {
    /// The index of the first token.
    pub offset: usize,
    /// The number of tokens.
    pub length: usize,
}

/// How an image is cut into patches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    /// Frames, rows and columns of patches: transformers' `image_grid_thw`.
    pub patches: [usize; 3],
    /// The side of the square of patches that makes one token.
    pub merge_size: usize,
}

impl Prompt {
    /// Each token's M-RoPE position as (time, row, column). Text has the same on all three axes,
    /// as has every token of a model without M-RoPE.
    pub fn positions(&self) -> Vec<[usize; 3]> {
        let mut positions = Vec::with_capacity(self.token_ids.len());
        let mut next = 0..;
        for (placeholder, grid) in self.placeholders.iter().zip(&self.grids) {
            let text = placeholder.offset.saturating_sub(positions.len());
            positions.extend(next.by_ref().take(text).map(|position| [position; 3]));
            let [_, rows, columns] = grid.patches.map(|side| side / grid.merge_size.max(1));
            let start = next.start;
            for row in 0..rows {
                positions.extend((0..columns).map(|column| [start, start + row, start + column]));
            }
            next.start += rows.max(columns);
        }
        let text = self.token_ids.len().saturating_sub(positions.len());
        positions.extend(next.take(text).map(|position| [position; 3]));
        positions
    }
}
