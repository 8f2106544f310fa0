"""Seeded random checkpoints that transformers saves, and their comparison with `plumbline score`.

Nothing is downloaded. PLUMBLINE_DEVICE picks the device (default: cpu), and PLUMBLINE_SEED
the weights.
"""

import copy
import json
import os
import subprocess

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

DEVICE = os.environ.get("PLUMBLINE_DEVICE", "cpu")
SEED = int(os.environ.get("PLUMBLINE_SEED", "0"))
TOLERANCE = 1e-3
NEAR_TIE = 2e-5
SHAPES = [(1, 0), (3, 2), (40, 300), (513, 0), (130, 19)]
SMALL = {
    "vocab_size": 1003,
    "hidden_size": 192,
    "intermediate_size": 328,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
}


def save_random(folder, model_type, dtype, settings, **options):
    """Writes a sharded checkpoint in which every weight matters: no flat softmax, no unit norm."""
    config = AutoConfig.for_model(model_type, **copy.deepcopy(SMALL | settings))
    model = randomized(AutoModelForCausalLM.from_config(config)).to(getattr(torch, dtype))
    model.save_pretrained(folder, **{"max_shard_size": "1MB"} | options)


def randomized(model):
    torch.manual_seed(SEED)
    for name, weight in model.state_dict(keep_vars=True).items():
        if name.endswith("tid2eid"):
            ranked = torch.rand(len(weight), model.config.n_routed_experts).argsort()
            weight.data.copy_(ranked[:, : weight.shape[1]])
        elif name.endswith(("layer_scalar", "scale")):
            weight.data.uniform_(0.6, 1.4)
        elif weight.ndim > 1:
            inputs = weight[0].numel() if weight.ndim > 3 else weight.shape[-1]
            weight.data.normal_(std=1.5 * inputs**-0.5)
        elif name.endswith("A_log"):
            # From heads that forget at once to heads that remember the whole prompt.
            weight.data = torch.linspace(-7, 2, len(weight))
        else:
            # MiniMax M3's norms add 1. Around 2, they would sharpen its attention fourfold.
            is_factor = "norm" in name and "minimax_m3" not in model.config.model_type
            weight.data.normal_(mean=float(is_factor and "bias" not in name), std=0.3)
    return model


def edit_config(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: config[k] for k in config.keys() - without}))


def read_weights(folder):
    return {k: v for shard in folder.glob("*.safetensors") for k, v in load_file(shard).items()}


def write_like(original, folder, tensors, **changes):
    """A checkpoint with another's config and these tensors."""
    folder.mkdir()
    (folder / "config.json").write_text((original / "config.json").read_text())
    edit_config(folder, **changes)
    save_file({k: v.contiguous().clone() for k, v in tensors.items()}, folder / "model.safetensors")
    return folder


def rewrite_as_version_4(folder):
    """Moves RoPE's settings to where transformers 4 kept them, and drops what it didn't write."""
    path = folder / "config.json"
    config = json.loads(path.read_text())
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    rope["type"] = rope.pop("rope_type")
    config["rope_scaling"] = None if rope["type"] == "default" else rope
    config["torch_dtype"] = config.pop("dtype")
    config.pop("layer_types", None)
    path.write_text(json.dumps(config))


def score(plumbline, folder, rows, *flags):
    command = [plumbline, "score", "--model", folder, "--top", "5", "-", *flags]
    command += [] if "--device" in flags else ["--device", DEVICE]
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    out = subprocess.run(command, input=lines, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in out.splitlines()]


def top_error(top, expected):
    ours = torch.tensor([token["logprob"] for token in top])
    same_ids = ours - expected[[token["id"] for token in top]]
    same_ranks = ours - expected.topk(5).values
    return torch.cat([same_ids, same_ranks]).abs().max().item()


@torch.inference_mode()
def assert_matches(plumbline, folder, shapes=SHAPES, loader=AutoModelForCausalLM, oracle=None):
    """Scores one batch with these lengths of prompt and answer, at every answer position."""
    model = loader.from_pretrained(oracle or folder, dtype=torch.float32)
    drawn = [draw(model, prompt, answer) for prompt, answer in shapes]
    assert_scores(score(plumbline, folder, [row for row, _ in drawn]), drawn)


class NearTies(torch.overrides.TorchFunctionMode):
    """Notices a top-k, in a router or an indexer, that another rounding could decide otherwise."""

    found = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.topk, torch.Tensor.topk):
            values, count = args[0], args[1] if len(args) > 1 else kwargs["k"]
            if count < values.shape[-1]:
                last, left_out = values.topk(count + 1).values[..., -2:].unbind(-1)
                near = last - left_out < NEAR_TIE * (0.1 + last.abs())
                self.found |= bool((near & (last.abs() < 1e30)).any())
        return function(*args, **kwargs)


def draw(model, prompt, answer):
    """A random row that meets no near tie, and its logits."""
    for _ in range(200):
        ids = torch.randint(SMALL["vocab_size"], [1, prompt + answer])
        with NearTies() as ties:
            logits = model(ids, logits_to_keep=answer + 1, use_cache=False).logits[0]
        if not ties.found:
            row = {"token_ids": ids[0, :prompt].tolist(), "answer_ids": ids[0, prompt:].tolist()}
            return row, logits
    raise AssertionError("every row meets a near tie")


def assert_scores(lines, rows_with_logits):
    errors = []
    for scores, (row, logits) in zip(lines, rows_with_logits, strict=True):
        answer = row["answer_ids"]
        expected = logits.log_softmax(-1)
        errors.append(top_error(scores["top"], expected[0]))
        assert [position["token"]["id"] for position in scores.get("answer", [])] == answer
        for index, position in enumerate(scores.get("answer", [])):
            errors.append(top_error(position["top"], expected[index]))
            errors.append(abs(position["token"]["logprob"] - expected[index, answer[index]].item()))
            errors.append(abs(position["log_sum_exp"] - logits[index].logsumexp(0).item()))
    print(f"largest error {max(errors):.1e}")
    assert max(errors) < TOLERANCE
