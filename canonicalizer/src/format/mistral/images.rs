//! In Mistral's format an image is rows of pads, each with a token that ends it.

use serde_json::Value;

use crate::format::writer::id_of;
use crate::request::Request;
use crate::vision::image::{self, Image, Size};
use crate::{Error, Placeholder, Prompt, Tokenizer};

pub const IMAGE: &str = "[IMG]";
/// Several times any model's context.
const MAX_TOKENS: usize = 4 << 20;

pub struct Images {
    /// The side of one token's square, and the longest side of an image, in pixels.
    token: f64,
    max_side: f64,
}

impl Images {
    pub fn of(config: &Value) -> Option<Self> {
        let number = |key| config.get(key)?.as_u64().filter(|&it| it > 0).map(|it| it as f64);
        let token = number("image_patch_size")? * number("spatial_merge_size").unwrap_or(1.0);
        Some(Self { token, max_side: number("max_image_size")? })
    }

    /// `order` says which of the request's images each placeholder stands for.
    pub fn expand(
        &self,
        mut prompt: Prompt,
        request: &Request,
        order: impl Iterator<Item = usize>,
        tokenizer: &Tokenizer,
    ) -> Result<Prompt, Error> {
        let images = request.images().map(image::read).collect::<Result<Vec<_>, _>>()?;
        let images: Option<Vec<&Image>> = order.map(|at| images.get(at)?.as_ref()).collect();
        let Some(images) = images else { return Ok(prompt) };
        let (turned, _) = self.ids(&prompt, images.iter().map(|it| it.upright), tokenizer)?;
        (prompt.token_ids, prompt.placeholders) =
            self.ids(&prompt, images.iter().map(|it| it.stored), tokenizer)?;
        prompt.exif_alternative = (turned != prompt.token_ids).then_some(turned);
        Ok(Prompt { expanded: true, ..prompt })
    }

    fn ids(
        &self,
        prompt: &Prompt,
        mut sizes: impl Iterator<Item = Size>,
        tokenizer: &Tokenizer,
    ) -> Result<(Vec<u32>, Vec<Placeholder>), Error> {
        let (pad, row_end) = (id_of(tokenizer, IMAGE)?, id_of(tokenizer, "[IMG_BREAK]")?);
        let end = id_of(tokenizer, "[IMG_END]")?;
        let (mut ids, mut placeholders) = (Vec::new(), Vec::new());
        for between in prompt.unexpanded_ids.split(|&id| id == pad) {
            ids.extend(between);
            let Some(size) = sizes.next() else { continue };
            let shrink = (size.long() / self.max_side).max(1.0);
            let tokens =
                |side: f64| ((side / shrink).round_ties_even().max(1.0) / self.token).ceil();
            let (columns, rows) = (tokens(size.width) as usize, tokens(size.height) as usize);
            let (offset, length) = (ids.len(), rows * (columns + 1) - 1);
            if offset + length > MAX_TOKENS {
                return Err(Error::Image(format!(
                    "the expanded prompt exceeds {MAX_TOKENS} tokens"
                )));
            }
            ids.extend(std::iter::repeat_n(pad, columns).chain([row_end]).cycle().take(length));
            ids.push(end);
            placeholders.push(Placeholder { offset, length });
        }
        Ok((ids, placeholders))
    }
}
