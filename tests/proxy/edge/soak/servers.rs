//! Backends and a reference, each a process that can be killed and started again on its port.

use std::fs;
use std::io::Read;
use std::net::TcpStream;
use std::process::{Command, Stdio};

use serde_json::{Map, Value, json};

use crate::edge::rig::Process;
use crate::support::{
    Call, Fault, MODEL, Model, Port, Script, StandIn, Vllm, plumbline, wait_until,
};

/// Makes this test binary a backend: its address, and how often it cuts an answer (0 for never).
const ROLE: &str = "PLUMBLINE_SOAK_BACKEND";
const VOCABULARY: usize = 512;
const HIDDEN: usize = 16;

pub fn tale(number: usize) -> String {
    format!("The keeper climbed {number} steps each evening, carrying oil.")
}

/// In a backend's process, serves until the test's process has gone.
pub fn serve_if_asked() {
    let Ok(role) = std::env::var(ROLE) else { return };
    let (address, every) = role.split_once(' ').unwrap();
    let every: usize = every.parse().unwrap();
    let script = move |call: &Call| {
        let number: usize = call.prompt.split('#').nth(1).unwrap().parse().unwrap();
        let script = Script::of(tale(number));
        match number.checked_rem(every) {
            Some(0) => script.fails_after(number / every % 9, Fault::Cut),
            Some(1) => script.fails_after(number / every % 9, Fault::CutInsideEvent),
            _ => script,
        }
    };
    let _running = StandIn::new(Vllm).decides(script).start_at(address.parse().unwrap());
    let _ = std::io::stdin().read(&mut [0]);
    std::process::exit(0);
}

pub struct Server {
    port: Port,
    command: Command,
    pub process: Option<Process>,
}

impl Server {
    pub fn backend(cuts_every: usize) -> Self {
        let (port, mut command) = (Port::reserve(), Command::new(std::env::current_exe().unwrap()));
        command.args(["--ignored", "soak_loses_no_request"]).stdin(Stdio::piped());
        command.env(ROLE, format!("{} {cuts_every}", port.address));
        Self::start(port, command)
    }

    pub fn reference(model: &Model) -> Self {
        let (port, mut command) = (Port::reserve(), plumbline());
        command.args(["reference", "--device=cpu", "--threads=1", "--served-model-name", MODEL]);
        command.arg(format!("--listen={}", port.address)).arg("--model").arg(model.path());
        command.stderr(Stdio::null());
        Self::start(port, command)
    }

    fn start(port: Port, mut command: Command) -> Self {
        command.stdout(Stdio::null());
        let mut server = Self { port, command, process: None };
        server.restart();
        server
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.port.address)
    }

    pub fn restart(&mut self) {
        self.process = None;
        self.process = Some(Process(self.command.spawn().unwrap()));
        wait_until("the server listens", || TcpStream::connect(self.port.address).is_ok());
    }
}

/// The stand-ins' tokenizer and template on a Llama whose weights are 0, which finds every answer
/// as likely as any other.
pub fn indifferent_model() -> Model {
    let model = Model::chatml();
    fs::remove_file(model.path().join("preprocessor_config.json")).unwrap();
    let config = json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN, "intermediate_size": HIDDEN, "num_hidden_layers": 1,
        "num_attention_heads": 2, "max_position_embeddings": 4096,
    });
    model.write("config.json", config);

    let tables =
        ["model.embed_tokens", "lm_head"].map(|name| (name.to_owned(), vec![VOCABULARY, HIDDEN]));
    let norms = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]
        .map(|name| (format!("model.{name}"), vec![HIDDEN]));
    let products = ("self_attn.q self_attn.k self_attn.v self_attn.o mlp.gate mlp.up mlp.down"
        .split(' '))
    .map(|name| (format!("model.layers.0.{name}_proj"), vec![HIDDEN, HIDDEN]));
    let (mut header, mut size) = (Map::new(), 0);
    for (name, shape) in tables.into_iter().chain(norms).chain(products) {
        let end = size + 4 * shape.iter().product::<usize>();
        let entry = json!({"dtype": "F32", "shape": shape, "data_offsets": [size, end]});
        header.insert(format!("{name}.weight"), entry);
        size = end;
    }
    let header = Value::from(header).to_string().into_bytes();
    let file = [(header.len() as u64).to_le_bytes().to_vec(), header, vec![0; size]].concat();
    fs::write(model.path().join("model.safetensors"), file).unwrap();
    model
}
