//! FP8 and NVFP4 checkpoints, as ModelOpt, compressed-tensors and block-FP8 lay them out.
//!
//! Only the weights are taken as quantized. The reference shows what those weights say when nothing
//! else is rounded, so scales for activations and for the KV cache go unused.

use plumbline_canonicalizer::ModelFiles;
use plumbline_kernels::{Dtype, Scales, Tensor};
use safetensors::Dtype as Stored;
use serde_json::{Map, Value, json};

use crate::checkpoint::Checkpoint;
use crate::config::{Config, unsupported};
use crate::{Error, Result};

const MODELOPT_FILE: &str = "hf_quant_config.json";
const ALGORITHMS: [&str; 6] =
    ["FP8", "FP8_PB_WO", "FP8_PER_CHANNEL_PER_TOKEN", "MIXED_PRECISION", "NVFP4", "W4A16_NVFP4"];
/// Tensors that would change what a weight means.
const UNSUPPORTED: [&str; 4] =
    ["pre_quant_scale", "svdquant_lora_a", "weight_g_idx", "weight_zero_point"];

/// Refuses a model that asks for any other scheme, in any of the places where vLLM looks for one.
pub fn check(files: &ModelFiles, config: &Config) -> Result<()> {
    for config in config.section("text_config")?.iter().chain([config]) {
        for key in ["quantization_config", "compression_config"] {
            config.section(key)?.iter().try_for_each(check_scheme)?;
        }
    }
    // ModelOpt's older checkpoints have only its own file.
    let Some(json) = files.json(MODELOPT_FILE)? else { return Ok(()) };
    Config::new(json).and_then(|file| check_scheme(&file)).map_err(|error| match error {
        Error::Config(reason) => Error::Checkpoint(format!("{MODELOPT_FILE}: {reason}")),
        other => other,
    })
}

fn check_scheme(quantization: &Config) -> Result<()> {
    quantization.section("quantization")?.iter().try_for_each(check_scheme)?;
    let names = |names: &[&str]| names.iter().map(|name| json!(name)).collect::<Vec<_>>();
    quantization.allow_only(
        "quant_method",
        &names(&["compressed-tensors", "fp8", "modelopt", "modelopt_fp4", "modelopt_mixed"]),
    )?;
    // ModelOpt writes some in lower case.
    let algorithm = quantization.optional::<String>("quant_algo")?;
    let is_known = |name: &str| ALGORITHMS.iter().any(|known| known.eq_ignore_ascii_case(name));
    if let Some(algorithm) = algorithm.filter(|algorithm| !is_known(algorithm)) {
        return Err(unsupported("quant_algo", json!(algorithm)));
    }
    let layers: Map<_, _> = quantization.optional("quantized_layers")?.unwrap_or_default();
    layers.into_values().try_for_each(|layer| check_scheme(&Config::new(layer)?))?;
    quantization.allow_only(
        "format",
        &names(&["float-quantized", "mixed-precision", "naive-quantized", "nvfp4-pack-quantized"]),
    )?;
    quantization.allow_only("fmt", &[json!("e4m3")])?;
    quantization.allow_only("transform_config", &[json!({})])?;
    if let Some(sparsity) = quantization.section("sparsity_config")? {
        sparsity.allow_only("format", &[json!("dense")])?;
    }
    check_block(quantization, "weight_block_size")?;

    let groups: Map<_, _> = quantization.optional("config_groups")?.unwrap_or_default();
    for group in groups.into_values() {
        let Some(weights) = Config::new(group)?.section("weights")? else { continue };
        weights.allow_only("type", &[json!("float")])?;
        weights.allow_only("symmetric", &[json!(true)])?;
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

/// The weight of the linear layer whose tensors start with `prefix`, still packed if it is stored so.
pub fn weight(checkpoint: &Checkpoint, prefix: &str, shape: [usize; 2]) -> Result<Tensor> {
    let name = |suffix: &str| format!("{prefix}{suffix}");
    let has = |suffix: &str| checkpoint.has(&name(suffix));
    let refuse = |suffix: &str| {
        Error::Checkpoint(format!(
            "the checkpoint has {}, which the reference does not implement",
            name(suffix)
        ))
    };
    if let Some(suffix) = UNSUPPORTED.into_iter().find(|suffix| has(suffix)) {
        return Err(refuse(suffix));
    }
    let global = |suffix: &str| {
        Ok::<_, Error>(checkpoint.scales(&name(suffix), |_| Some([1, 1]))?.to_f32()[0])
    };

    // Despite its name, block-FP8's `weight_scale_inv` multiplies too.
    let grid = if has("weight_scale_inv") { "weight_scale_inv" } else { "weight_scale" };
    let (packed, dtype, multiplier, divisor) = match checkpoint.dtype(&name("weight")) {
        Some(Stored::F8_E4M3) => ("weight", Dtype::Fp8, 1.0, 1.0),
        Some(Stored::U8) => ("weight", Dtype::Fp4, global("weight_scale_2")?, 1.0),
        None if has("weight_packed") => {
            ("weight_packed", Dtype::Fp4, 1.0, global("weight_global_scale")?)
        }
        stored => {
            let weight = checkpoint.tensor(&name("weight"), &shape)?;
            // Such weights are yet to be rounded, which a server does as it loads them.
            return if stored.is_some() && has(grid) { Err(refuse(grid)) } else { Ok(weight) };
        }
    };
    let packed = checkpoint.packed(&name(packed), dtype, shape)?;
    let grid = checkpoint.scales(&name(grid), |stored| match *stored {
        [] => Some([1, 1]),
        [rows] => Some([rows, 1]),
        [rows, columns] | [rows, 1, columns, 1] => Some([rows, columns]),
        _ => None,
    })?;
    let block = [0, 1].map(|axis| match grid.shape()[axis] {
        0 | 1 => shape[axis],
        blocks => shape[axis].div_ceil(blocks).next_power_of_two(),
    });
    let scaled = packed.scaled(Scales { grid, block, multiplier, divisor });
    scaled
        .map_err(|error| Error::Checkpoint(format!("the checkpoint's {}: {error}", name("weight"))))
}
