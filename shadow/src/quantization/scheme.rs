//! Which of the schemes that a config may name are implemented.

use plumbline_canonicalizer::ModelFiles;
use serde_json::{Map, Value, json};

use crate::config::{Config, unsupported};
use crate::{Error, Result};

/// Where config.json has the settings.
pub const KEYS: [&str; 2] = ["quantization_config", "compression_config"];
/// Where older checkpoints of ModelOpt, AWQ and GPTQ keep the settings that config.json lacks.
pub const FILES: [&str; 3] = ["hf_quant_config.json", "quant_config.json", "quantize_config.json"];
const METHODS: [&str; 9] = [
    "awq",
    "compressed-tensors",
    "fp8",
    "gptq",
    "modelopt",
    "modelopt_fp4",
    "modelopt_mixed",
    "mxfp4",
    "mxfp8",
];
/// ModelOpt's.
const ALGORITHMS: [&str; 7] = [
    "FP8",
    "FP8_PB_WO",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "MIXED_PRECISION",
    "MXFP8",
    "NVFP4",
    "W4A16_NVFP4",
];
/// Those of compressed-tensors, and GPTQ's first.
const FORMATS: [&str; 9] = [
    "float-quantized",
    "gptq",
    "int-quantized",
    "mixed-precision",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "pack-quantized",
];

/// Refuses a model that asks for any other scheme, in any of the places where vLLM looks for one.
pub fn check(files: &ModelFiles, config: &Config) -> Result<()> {
    for config in config.section("text_config")?.iter().chain([config]) {
        for key in KEYS {
            config.section(key)?.iter().try_for_each(check_scheme)?;
        }
    }
    for file in FILES {
        let Some(json) = files.json(file)? else { continue };
        Config::new(json).and_then(|json| check_scheme(&json)).map_err(|error| match error {
            Error::Config(reason) => Error::Quantization(file, reason),
            other => other,
        })?;
    }
    Ok(())
}

fn check_scheme(quantization: &Config) -> Result<()> {
    quantization.section("quantization")?.iter().try_for_each(check_scheme)?;
    let names = |names: &[&str]| names.iter().map(|name| json!(name)).collect::<Vec<_>>();
    quantization.allow_only("quant_method", &names(&METHODS))?;
    if quantization.optional::<String>("quant_method")?.is_none_or(|method| method == "awq") {
        quantization.allow_only("version", &names(&["gemm", "GEMM"]))?;
    }
    quantization.allow_only("checkpoint_format", &[json!("gptq")])?;
    quantization.allow_only("bits", &[json!(4), json!(8)])?;
    // ModelOpt writes some in lower case.
    let algorithm = quantization.optional::<String>("quant_algo")?;
    let is_known = |name: &str| ALGORITHMS.iter().any(|known| known.eq_ignore_ascii_case(name));
    if let Some(algorithm) = algorithm.filter(|algorithm| !is_known(algorithm)) {
        return Err(unsupported("quant_algo", json!(algorithm)));
    }
    let layers: Map<_, _> = quantization.optional("quantized_layers")?.unwrap_or_default();
    layers.into_values().try_for_each(|layer| check_scheme(&Config::new(layer)?))?;
    quantization.allow_only("format", &names(&FORMATS))?;
    quantization.allow_only("fmt", &names(&["e4m3", "float8_e4m3fn"]))?;
    quantization.allow_only("transform_config", &[json!({})])?;
    if let Some(sparsity) = quantization.section("sparsity_config")? {
        sparsity.allow_only("format", &[json!("dense")])?;
    }
    check_block(quantization, "weight_block_size")?;
    check_block(quantization, "group_size")?;

    let groups: Map<_, _> = quantization.optional("config_groups")?.unwrap_or_default();
    for group in groups.into_values() {
        let Some(weights) = Config::new(group)?.section("weights")? else { continue };
        weights.allow_only("num_bits", &[json!(4), json!(8)])?;
        if weights.optional::<String>("type")?.as_deref() != Some("int") {
            weights.allow_only("type", &[json!("float")])?;
            weights.allow_only("symmetric", &[json!(true)])?;
        }
        check_block(&weights, "block_structure")?;
        check_block(&weights, "group_size")?;
    }
    Ok(())
}

/// Blocks whose sides are powers of two can be told from the number of scales alone.
fn check_block(config: &Config, key: &str) -> Result<()> {
    let Some(block) = config.optional::<Value>(key)? else { return Ok(()) };
    let sides = block.as_array().map_or(std::slice::from_ref(&block), Vec::as_slice);
    if sides.iter().all(|side| *side == -1 || side.as_u64().is_some_and(u64::is_power_of_two)) {
        Ok(())
    } else {
        Err(unsupported(key, block))
    }
}
