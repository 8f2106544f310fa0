//! Where a model keeps its templates, in transformers' order of precedence.

use plumbline_common::text::trim_bom;
use serde_json::Value;

use crate::canonicalizer::Configs;
use crate::{Error, ModelFiles};

const MAX_NAME_BYTES: usize = 64;

/// The operator's choice: a template's text, or the name of one that the model has.
pub fn chosen(files: &ModelFiles, configs: &Configs, chosen: String) -> Result<String, Error> {
    let text = trim_bom(&chosen);
    let is_name = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
    if text.len() > MAX_NAME_BYTES || !text.chars().all(is_name) {
        return Ok(text.to_owned());
    }
    let unknown = || Error::Template(format!("{} has none named {text:?}", files.name()));
    of_tokenizer(files, configs, text)?.ok_or_else(unknown)
}

/// The template for requests without tools, and the one for those with, if it is another.
///
/// A processor's template often knows nothing of tools. With tools, vLLM and trtllm-serve both
/// take the tokenizer's.
pub fn own(
    files: &ModelFiles,
    configs: &Configs,
) -> Result<(Option<String>, Option<String>), Error> {
    let tokenizers = of_tokenizer(files, configs, "default")?;
    let legacy = files.json("chat_template.json")?.unwrap_or_default();
    let processors = [&configs.processor, &legacy].into_iter().find_map(|c| named(c, "default"));
    let plain = processors.or_else(|| tokenizers.clone());
    let with_tools = of_tokenizer(files, configs, "tool_use")?.or(tokenizers);
    let with_tools = with_tools.filter(|template| Some(template) != plain.as_ref());
    Ok((plain, with_tools))
}

pub fn own_template(files: &ModelFiles, configs: &Configs) -> Result<Option<String>, Error> {
    Ok(own(files, configs)?.0)
}

/// The name and the source of the model's own tokenizer class, which is read and never run.
pub fn python_tokenizer(
    files: &ModelFiles,
    configs: &Configs,
) -> Result<Option<(String, String)>, Error> {
    let classes = configs.tokenizer["auto_map"]["AutoTokenizer"].as_array();
    let class = classes.into_iter().flatten().find_map(Value::as_str);
    // The class may be in another repository, as in `owner/name--module.Class`.
    let module = class.and_then(|class| Some(class.rsplit("--").next()?.rsplit_once('.')?.0));
    let Some(file) = module.map(|module| format!("{module}.py")) else { return Ok(None) };
    Ok(files.text(&file)?.map(|code| (file, code)))
}

/// Template files replace all the templates in `tokenizer_config.json`.
fn of_tokenizer(
    files: &ModelFiles,
    configs: &Configs,
    name: &str,
) -> Result<Option<String>, Error> {
    let default = files.text("chat_template.jinja")?;
    let in_config = named(&configs.tokenizer, name).filter(|_| default.is_none());
    Ok(match name {
        "default" => default,
        _ => files.text(&format!("additional_chat_templates/{name}.jinja"))?,
    }
    .or(in_config))
}

fn named(config: &Value, name: &str) -> Option<String> {
    let template = match &config["chat_template"] {
        Value::Array(all) => &all.iter().find(|entry| entry["name"] == name)?["template"],
        Value::Object(all) => all.get(name)?,
        only => Some(only).filter(|_| name == "default")?,
    };
    template.as_str().map(str::to_owned)
}
