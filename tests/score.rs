//! `plumbline score` as a user meets it. tests/oracle holds its numbers to transformers'.

#![cfg(test)]

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Output, Stdio};

use plumbline_test_support::hub::{self, MockHub};
use plumbline_test_support::{merged, plumbline, tiny_model};
use serde_json::{Value, json};

const ROW: &str = r#"{"token_ids": [1, 2, 3]}"#;

fn command(model: &Path) -> Command {
    let mut command = plumbline();
    command.args(["score", "--model"]).arg(model).env("CUDA_VISIBLE_DEVICES", "");
    command
}

fn score(model: &Path, flags: &[&str], input: &str) -> Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, input).unwrap();
    command(model).args(flags).arg(file.path()).output().unwrap()
}

fn rows(output: &Output) -> Vec<Value> {
    output.stdout.lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect()
}

#[track_caller]
fn assert_refused(model: &Path, flags: &[&str], words: &str) {
    let output = score(model, flags, ROW);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0), "{stderr}");
    assert!(stderr.contains(words) && stderr.lines().count() == 1, "{words:?} in {stderr}");
}

fn edit_config(model: &Path, changes: Value) {
    let path = model.join("config.json");
    let config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    fs::write(path, merged(config, changes).to_string()).unwrap();
}

#[test]
fn a_request_may_be_spread_over_lines_or_stand_in_a_list() {
    let (model, chat) =
        (tiny_model::write(), json!({"messages": [{"role": "user", "content": "Hi"}]}));
    let expected = rows(&score(model.path(), &[], &chat.to_string()));
    assert!(expected[0]["top"].is_array());
    for text in [
        format!("{chat:#}"),
        format!("\u{feff}{chat:#}\n").replace('\n', "\r\n"),
        format!("[\n\n{chat:#}]"),
    ] {
        assert_eq!(rows(&score(model.path(), &[], &text)), expected);
    }
    let broken = score(model.path(), &[], "{\n  \"messages\": [\n  oops\n}");
    assert!(String::from_utf8_lossy(&broken.stderr).contains("line 3"), "{broken:?}");
}

#[test]
fn a_chat_request_scores_as_its_ids_do_however_the_file_was_saved() {
    let model = tiny_model::write();
    let chat = json!({"messages": [{"role": "user", "content": "Hi"}]});
    let ids =
        b"user:Hi".map(u32::from).into_iter().chain([256]).chain(b"assistant:".map(u32::from));
    let ids = json!({"token_ids": ids.collect::<Vec<_>>()});
    let output = score(model.path(), &["--top", "3"], &format!("\u{feff}{chat}\r\n\r\n{ids}"));
    assert!(output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("falling back to the CPU"));
    let [from_chat, from_ids] = &rows(&output)[..] else { panic!("{output:?}") };
    assert_eq!(from_chat.as_object().unwrap().len(), 1);
    assert_eq!(from_chat["top"].as_array().unwrap().len(), 3);
    for (a, b) in (0..3).map(|rank| (&from_chat["top"][rank], &from_ids["top"][rank])) {
        assert_eq!(a["id"], b["id"]);
        assert!((a["logprob"].as_f64().unwrap() - b["logprob"].as_f64().unwrap()).abs() < 1e-5);
    }
}

#[test]
fn a_bad_line_costs_only_itself() {
    let model = tiny_model::write();
    edit_config(model.path(), json!({"image_token_id": 9}));
    let bad = [
        (json!({"token_ids": [1, 9]}).to_string(), "stands for an image"),
        ("{".to_owned(), "EOF"),
        ("{}".to_owned(), "`messages` or `token_ids`"),
        (json!({"token_ids": []}).to_string(), "no tokens"),
        (json!({"token_ids": [tiny_model::VOCAB]}).to_string(), "outside the vocabulary"),
        (json!({"token_ids": vec![0; tiny_model::CONTEXT + 1]}).to_string(), "context length"),
        (json!({"token_ids": [1], "placeholders": [{}]}).to_string(), "no images"),
    ];
    let input: String = bad.iter().map(|(line, _)| format!("{line}\n{ROW}\n")).collect();
    let output = score(model.path(), &[], &input);
    assert_eq!(output.status.code(), Some(2));
    let rows = rows(&output);
    assert_eq!(rows.len(), 2 * bad.len());
    for (pair, (_, words)) in rows.chunks(2).zip(bad) {
        assert!(pair[0]["error"].as_str().unwrap().contains(words), "{words:?} in {}", pair[0]);
        assert_eq!(pair[1]["top"][0]["id"], rows[1]["top"][0]["id"].as_u64().unwrap());
    }
}

#[test]
fn a_pipe_is_answered_line_by_line_without_a_tokenizer() {
    let model = tiny_model::write();
    fs::remove_file(model.path().join("tokenizer.json")).unwrap();
    let mut command = command(model.path());
    let mut child = command.arg("-").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut answers = BufReader::new(child.stdout.take().unwrap()).lines();
    for _ in 0..2 {
        writeln!(child.stdin.as_ref().unwrap(), "{ROW}").unwrap();
        assert!(answers.next().unwrap().unwrap().starts_with(r#"{"top":[{"id":"#));
    }
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_missing_model_or_gpu_is_one_message() {
    assert_refused(Path::new("/no/such/model"), &[], "/no/such/model");
    assert_refused(tempfile::tempdir().unwrap().path(), &[], "config.json");
    assert_refused(tiny_model::write().path(), &["--device", "cuda"], "CUDA");
}

#[test]
fn a_damaged_checkpoint_is_one_message() {
    let model = tiny_model::write();
    let path = model.path().join("model.safetensors");
    let whole = fs::read(&path).unwrap();
    for length in [whole.len() - 1, 100, 5, 0] {
        fs::write(&path, &whole[..length]).unwrap();
        assert_refused(model.path(), &[], "model.safetensors: truncated");
    }
    fs::write(&path, "version https://git-lfs.github.com/spec/v1\n").unwrap();
    assert_refused(model.path(), &[], "git lfs pull");
    fs::remove_file(&path).unwrap();
    assert_refused(model.path(), &[], "has no weights");
    let index = json!({"weight_map": {"lm_head.weight": "part-2.safetensors"}});
    fs::write(model.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
    assert_refused(model.path(), &[], "part-2.safetensors");
}

#[test]
fn nan_weights_give_an_error_and_no_scores() {
    let model = tiny_model::write();
    let path = model.path().join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    *bytes.last_chunk_mut().unwrap() = f32::NAN.to_le_bytes();
    fs::write(path, bytes).unwrap();
    assert!(rows(&score(model.path(), &[], ROW))[0]["error"].as_str().unwrap().contains("NaN"));
}

#[test]
fn a_checkpoint_larger_than_memory_is_scored() {
    let model = tiny_model::write();
    let expected = rows(&score(model.path(), &[], ROW));
    let bytes = 1_u64 << 40;
    let header =
        json!({"mtp.unread": {"dtype": "U8", "shape": [bytes], "data_offsets": [0, bytes]}});
    let header = header.to_string();
    let mut large = File::create(model.path().join("large.safetensors")).unwrap();
    large.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    // Sparse, so it takes no disk.
    large.set_len(8 + header.len() as u64 + bytes).unwrap();
    fs::rename(model.path().join("model.safetensors"), model.path().join("small.safetensors"))
        .unwrap();
    let index = json!({"weight_map": {"a": "small.safetensors", "b": "large.safetensors"}});
    fs::write(model.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
    assert_eq!(rows(&score(model.path(), &[], ROW)), expected);
}

#[test]
fn overrides_change_the_config_as_editing_it_would() {
    let yarn = json!({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 2});
    let (overridden, edited) = (tiny_model::write(), tiny_model::write());
    let scaled = json!({"rope_scaling": {"type": "linear", "factor": 3, "rope_theta": 7}});
    edit_config(overridden.path(), scaled);
    edit_config(edited.path(), json!({"rope_scaling": yarn, "rope_theta": 7}));
    let overrides = json!({"rope_parameters": yarn}).to_string();
    let scores = rows(&score(overridden.path(), &["--config-overrides", &overrides], ROW));
    assert_eq!(scores, rows(&score(edited.path(), &[], ROW)));
    assert_ne!(scores, rows(&score(overridden.path(), &[], ROW)));
    assert_refused(edited.path(), &["--config-overrides", r#"{"logit_scale": 2}"#], "logit_scale");
}

#[test]
fn what_is_not_implemented_is_refused_by_name_before_any_weights_are_needed() {
    for (changes, words) in [
        (json!({"model_type": "rwkv"}), "rwkv"),
        (json!({"architectures": ["LlamaForSequenceClassification"]}), "SequenceClassification"),
        (json!({"hidden_act": "gelu"}), "`hidden_act` is \"gelu\""),
        (json!({"rope_scaling": {"type": "ntk"}}), "ntk"),
        (json!({"rope_scaling": {"type": "dynamic", "alpha": 1000}}), "alpha"),
        (json!({"logit_scale": 0.5}), "logit_scale"),
        (json!({"layer_types": ["sliding_attention"]}), "layer_types"),
        (json!({"sliding_window": 2}), "sliding_window"),
        (json!({"model_type": "mistral", "architectures": null, "llama_4_scaling": {}}), "llama_4"),
        (json!({"rope_parameters": {"rope_type": "llama3"}}), "`factor` is missing"),
        (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        (json!({"quantization_config": {"quant_method": "awq", "version": "gemv"}}), "gemv"),
        (json!({"quantization_config": {"quant_method": "gptq", "bits": 3}}), "`bits` is 3"),
        (json!({"quantization_config": {"checkpoint_format": "gptq_v2"}}), "gptq_v2"),
        (json!({"quantization_config": {"quant_algo": "NVFP4_AWQ"}}), "NVFP4_AWQ"),
        (json!({"quantization_config": {"format": "marlin-24"}}), "marlin-24"),
        (json!({"quantization_config": {"weight_block_size": [96, 128]}}), "weight_block_size"),
        (json!({"quantization_config": {"quantization": {"quant_algo": "INT8_SQ"}}}), "INT8_SQ"),
        (
            json!({"quantization_config": {"quantized_layers": {"lm_head": {"quant_algo": "W4A8_AWQ"}}}}),
            "W4A8",
        ),
        (json!({"text_config": {"quantization_config": {"quant_method": "hqq"}}}), "hqq"),
        (json!({"compression_config": {"format": "sparse-bitmask"}}), "sparse-bitmask"),
        (json!({"num_attention_heads": 0}), "num_attention_heads"),
        (json!({"num_hidden_layers": 1u64 << 40}), "num_hidden_layers"),
        (json!({"hidden_size": "16"}), "hidden_size"),
    ] {
        let model = tiny_model::write();
        fs::remove_file(model.path().join("model.safetensors")).unwrap();
        edit_config(model.path(), changes);
        assert_refused(model.path(), &[], words);
    }
}

#[test]
fn a_config_that_does_not_match_its_weights_names_the_tensor() {
    for (changes, words) in [
        (json!({"intermediate_size": 17}), "layers.0.mlp.gate_proj.weight has shape [16, 16]"),
        (json!({"num_hidden_layers": 2}), "layers.1.self_attn.q_proj.weight is missing"),
    ] {
        let model = tiny_model::write();
        edit_config(model.path(), changes);
        assert_refused(model.path(), &[], words);
    }
}

#[test]
fn modelopt_is_known_under_each_of_its_spellings() {
    let model = tiny_model::write();
    for settings in [
        json!({"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"}),
        json!({"quant_method": "modelopt", "quantization": {"quant_algo": "fp8_pb_wo"}}),
        json!({"quant_method": "modelopt_mixed", "quantized_layers": {"x": {"quant_algo": "FP8"}}}),
    ] {
        edit_config(model.path(), json!({"quantization_config": settings}));
        assert!(score(model.path(), &[], ROW).status.success(), "{settings}");
    }
    for file in [json!({"quant_algo": "W4A8"}), json!({"quantization": {"quant_algo": "W4A8"}})] {
        fs::write(model.path().join("hf_quant_config.json"), file.to_string()).unwrap();
        assert_refused(model.path(), &[], "hf_quant_config.json: `quant_algo` is \"W4A8\"");
    }
}

#[test]
fn a_tensor_that_goes_unused_is_named_unless_it_is_known_to_be_spare() {
    let warnings = |more: &[&str]| {
        let output = score(tiny_model::write_with(more).path(), &["--device", "cpu"], ROW);
        assert!(output.status.success());
        let stderr = String::from_utf8_lossy(&output.stderr);
        stderr.lines().filter(|line| line.contains("WARN")).collect::<String>()
    };
    let (spare, bias) =
        ("model.layers.0.self_attn.k_proj.k_scale", "model.layers.0.mlp.up_proj.bias");
    assert_eq!(warnings(&[spare, "mtp.fc.weight", "model.layers.0.mlp.up_proj.input_scale"]), "");
    let warning = warnings(&[spare, bias]);
    assert!(warning.contains(" 1 of") && warning.contains(bias), "{warning}");
}

#[test]
#[cfg(target_os = "linux")]
fn weights_without_room_are_refused_before_their_download() {
    let config = fs::read_to_string(tiny_model::write().path().join("config.json")).unwrap();
    let (hub, home) = (MockHub::start(String::new(), ""), tempfile::tempdir().unwrap());
    hub.state().checkpoint = Some((config, 1 << 55));
    let run = |words: &[&str]| {
        let mut command = plumbline();
        command.args(words).args(["--model", hub::MODEL, "--device=cpu"]).env_clear();
        let output = command.env("HF_HOME", home.path()).env("HF_ENDPOINT", &hub.url).output();
        String::from_utf8(output.unwrap().stderr).unwrap()
    };
    assert!(run(&["score", "-"]).contains("needs 32.0 PiB more on disk"));
    // As `serve` runs it.
    let refusal = run(&["reference", "--listen=127.0.0.1:0", "--in-background"]);
    assert!(refusal.contains("a download of that size is not started"), "{refusal}");
    assert!(!hub.state().requests.iter().any(|request| request.contains("/blob")));
}
