//! What a model's processor does to a prompt: each image's placeholder becomes its many tokens.
//!
//! The replacement is made in the text, which is then encoded whole, because an expansion's
//! newlines merge with their neighbours. Each family has a file that turns a size into that text.

mod config;
mod exif;
mod gemma3;
mod gemma4;
mod idefics3;
pub mod image;
mod internvl;
mod kimi;
mod llava_next;
mod qwen;
mod settings;

use plumbline_jinja::{Buffer, MAX_TEXT_BYTES, to_json};
use serde_json::Value;

use crate::canonicalizer::Configs;
use crate::request::Request;
use crate::tokenizer::SpecialTokens;
use crate::{Error, Grid, ModelFiles, Placeholder, Prompt, Tokenizer};
use config::Config;
pub use image::data_url_bytes;
use image::{Image, Size};
pub use settings::{Cut, ImageSettings};

const FAMILIES: [&Family; 7] = [
    &qwen::FAMILY,
    &idefics3::FAMILY,
    &gemma3::FAMILY,
    &gemma4::FAMILY,
    &kimi::FAMILY,
    &llava_next::FAMILY,
    &internvl::FAMILY,
];

/// A special token's name in the tokenizer's config, and its usual text.
type SpecialToken = (&'static str, &'static str);

type CutFn = fn(&Config, Size) -> Result<Cut, Error>;

struct Family {
    processors: &'static [&'static str],
    model_types: &'static [&'static str],
    /// What a template writes for an image.
    placeholder: SpecialToken,
    /// What a template writes around the placeholder.
    wrapper: [&'static str; 2],
    /// The token that stands for the image's embeddings.
    pad: SpecialToken,
    /// The `mm_processor_kwargs` that are understood. With any other, the size is unknown.
    kwargs: &'static [&'static str],
    /// Settings that the processor overrides, whatever the files say.
    overridden: &'static [&'static str],
    expand: fn(&Config, Size, &mut Expansion) -> Result<(), Error>,
    /// For the families whose pixels the reference computes.
    cut: Option<CutFn>,
}

/// The expanded text, as it is being written.
struct Expansion<'a> {
    tokens: &'a SpecialTokens,
    pad: &'a str,
    text: Buffer,
    /// The number of pads of the current image.
    pads: usize,
    grids: Vec<Grid>,
}

impl Expansion<'_> {
    fn text(&mut self, text: &str) -> Result<(), Error> {
        self.text.push(text).map_err(|_| too_long())
    }

    fn token(&mut self, (name, usual): SpecialToken) -> Result<(), Error> {
        self.text(self.tokens.get(name).unwrap_or(usual))
    }

    fn pads(&mut self, count: f64) -> Result<(), Error> {
        self.text.repeat(self.pad, count as usize).map_err(|_| too_long())?;
        self.pads += count as usize;
        Ok(())
    }
}

fn too_long() -> Error {
    Error::Image(format!("the expanded prompt exceeds {} MiB", MAX_TEXT_BYTES >> 20))
}

/// The model's family of processor, and its settings.
fn find_processor(
    files: &ModelFiles,
    configs: &Configs,
) -> Result<Option<(&'static Family, Config)>, Error> {
    let images = match &configs.processor["image_processor"] {
        Value::Null => files.json("preprocessor_config.json")?.unwrap_or_default(),
        nested => nested.clone(),
    };
    if images.is_null() && configs.processor.is_null() {
        return Ok(None);
    }
    let named_in = [&configs.processor, &images, &configs.tokenizer, &configs.model];
    let class = named_in.iter().find_map(|config| config["processor_class"].as_str());
    let family = FAMILIES.into_iter().find(|family| match class {
        Some(class) => family.processors.contains(&class),
        None => family.model_types.iter().any(|name| configs.model["model_type"] == *name),
    });
    Ok(family.map(|family| {
        let config = Config::default().with(&images).with(&configs.processor);
        (family, config.without(family.overridden))
    }))
}

pub struct Vision {
    family: &'static Family,
    config: Config,
    tokens: SpecialTokens,
}

impl Vision {
    /// `None` for a model without a processor, or with one that is not known here.
    pub fn load(
        files: &ModelFiles,
        configs: &Configs,
        tokens: SpecialTokens,
    ) -> Result<Option<Self>, Error> {
        Ok(find_processor(files, configs)?.map(|(family, config)| Self { family, config, tokens }))
    }

    /// The text that stands for one image in a prompt.
    pub fn marker(&self) -> String {
        self.family.wrapper.join(self.token(self.family.placeholder))
    }

    pub fn prompt(
        &self,
        text: String,
        request: &Request,
        tokenizer: &Tokenizer,
    ) -> Result<Prompt, Error> {
        // Unlike a tokenizer, a processor adds special tokens, unless the template did.
        let has_bos = self.tokens.get("bos_token").is_some_and(|bos| text.starts_with(bos));
        let encode =
            |text: &str| tokenizer.encode_prompt(text, !has_bos || request.add_special_tokens);
        let placeholder = self.token(self.family.placeholder);
        let images = request.images().map(image::read).collect::<Result<Vec<_>, _>>()?;
        let placed = text.matches(placeholder).count();
        if !images.is_empty() && placed != images.len() {
            let count = images.len();
            return Err(Error::Image(format!(
                "the prompt has {placed} {placeholder} for {count} images"
            )));
        }
        let ids = encode(&text)?;
        let mut prompt = request.unexpanded(text, ids, tokenizer.id_of_token(placeholder));
        let images: Vec<Image> = images.into_iter().flatten().collect();
        if images.is_empty() || images.len() < request.media.len() {
            return Ok(prompt);
        }
        let Some(config) = self.config_for(request)? else { return Ok(prompt) };

        let (text, pads, grids) =
            self.expand(&prompt.text, &config, images.iter().map(|i| i.stored))?;
        prompt.token_ids = encode(&text)?;
        prompt.placeholders = self.locate(&prompt.token_ids, &pads, tokenizer)?;
        (prompt.grids, prompt.expanded) = (grids, true);
        if images.iter().any(|image| image.upright != image.stored) {
            let (turned, ..) =
                self.expand(&prompt.text, &config, images.iter().map(|i| i.upright))?;
            prompt.exif_alternative = (turned != text).then(|| encode(&turned)).transpose()?;
        }
        Ok(prompt)
    }

    fn token(&self, (name, usual): SpecialToken) -> &str {
        self.tokens.get(name).filter(|token| !token.is_empty()).unwrap_or(usual)
    }

    /// `None` if the request has processor settings whose effect is not known here.
    fn config_for(&self, request: &Request) -> Result<Option<Config>, Error> {
        let Some(kwargs) = request.field("mm_processor_kwargs") else {
            return Ok(Some(self.config.clone()));
        };
        let is_known =
            |name: Option<&str>| name.is_some_and(|name| self.family.kwargs.contains(&name));
        if !kwargs.dict()?.iter().all(|(name, _)| is_known(name.as_str())) {
            return Ok(None);
        }
        let kwargs = serde_json::from_str(&to_json(kwargs)?);
        Ok(kwargs.ok().map(|kwargs| self.config.clone().with(&kwargs)))
    }

    /// The expanded text, each image's number of pads, and their grids.
    fn expand(
        &self,
        text: &str,
        config: &Config,
        mut sizes: impl Iterator<Item = Size>,
    ) -> Result<(String, Vec<usize>, Vec<Grid>), Error> {
        let (tokens, pad) = (&self.tokens, self.token(self.family.pad));
        let mut out =
            Expansion { tokens, pad, text: Buffer::default(), pads: 0, grids: Vec::new() };
        let mut pads = Vec::new();
        for between in text.split(self.token(self.family.placeholder)) {
            out.text(between)?;
            if let Some(size) = sizes.next() {
                (self.family.expand)(config, size, &mut out)?;
                pads.push(std::mem::take(&mut out.pads));
            }
        }
        Ok((out.text.into_string(), pads, out.grids))
    }

    fn locate(
        &self,
        ids: &[u32],
        pads: &[usize],
        tokenizer: &Tokenizer,
    ) -> Result<Vec<Placeholder>, Error> {
        let pad = self.token(self.family.pad);
        let id = tokenizer.id_of_token(pad);
        let id = id.ok_or_else(|| Error::Tokenizer(format!("the vocabulary lacks {pad}")))?;
        let mut offsets = (0..ids.len()).filter(|&offset| ids[offset] == id);
        let placeholders = pads.iter().map(|&count| {
            let offset = offsets.clone().next()?;
            Some(Placeholder { offset, length: offsets.nth(count.checked_sub(1)?)? + 1 - offset })
        });
        let placeholders = placeholders.collect::<Option<_>>().filter(|_| offsets.next().is_none());
        placeholders.ok_or_else(|| {
            Error::Image(format!("the prompt's {pad} tokens don't match its images"))
        })
    }
}
