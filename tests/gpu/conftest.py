"""Tests of the real binary on a real GPU. They need transformers and nvidia-ml-py."""

import json
import subprocess
import time

import pytest

SMALL = {
    "vocab_size": 32003,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}


@pytest.fixture(scope="session", autouse=True)
def gpu():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def checkpoint(tmp_path):
    """Saves a seeded random model in which every weight matters, and gives its folder."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    def save(model_type, **settings):
        torch.manual_seed(0)
        with torch.device("cuda"):
            config = AutoConfig.for_model(model_type, **SMALL | settings)
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for name, weight in model.named_parameters():
            if weight.ndim > 1:
                weight.data.normal_(std=1.2 * weight.shape[-1] ** -0.5)
            elif name.endswith("A_log"):
                # From heads that remember the whole prompt to heads that forget at once.
                weight.data.copy_(torch.linspace(-7, 2, len(weight)))
            else:
                # Most of Qwen3.5's norms add 1 to their weights.
                adds_one = model_type == "qwen3_5_text" and "linear_attn" not in name
                weight.data.normal_(mean=float("norm" in name and not adds_one), std=0.3)
        model.save_pretrained(tmp_path / "model")
        return tmp_path / "model"

    return save


@pytest.fixture
def held_mib():
    """Gives the GPU memory of a process, as the driver counts it."""
    import pynvml

    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(0)

    def held(pid):
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
        return sum(process.usedGpuMemory >> 20 for process in processes if process.pid == pid)

    return held


@pytest.fixture
def score(plumbline, tmp_path, held_mib):
    """Runs `plumbline score` on the GPU. Gives every answer token's logprob, and the peak MiB."""
    import torch

    def run(folder, rows, *flags):
        given, taken = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        given.write_text("".join(json.dumps(row) + "\n" for row in rows))
        command = [plumbline, "score", "--model", folder, "--device", "cuda", *flags, given]
        peak = 0
        with taken.open("w") as out, subprocess.Popen(command, stdout=out) as child:
            while child.poll() is None:
                peak = max(peak, held_mib(child.pid))
                time.sleep(0.01)
        assert child.returncode == 0
        answers = [json.loads(line)["answer"] for line in taken.read_text().splitlines()]
        return torch.tensor([at["token"]["logprob"] for answer in answers for at in answer]), peak

    return run
