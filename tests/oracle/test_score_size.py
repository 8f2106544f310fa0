"""Checkpoints that are larger than memory, and prompts as long as agents'."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest
from checkpoints import assert_matches, save_random, score

LIMIT = 96 << 20
WIDE_EXPERTS = {
    "hidden_size": 512,
    "num_hidden_layers": 4,
    "num_experts": 32,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 1024,
}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    save_random(folder, "qwen3_moe", "bfloat16", WIDE_EXPERTS, max_shard_size="1GB")
    assert (folder / "model.safetensors").stat().st_size > 4 * LIMIT
    return folder


def score_from_disk(plumbline, folder, row, before_start=None):
    """The scores, and the bytes that were read for them, with nothing of the weights cached."""
    with (folder / "model.safetensors").open("rb") as weights:
        os.fsync(weights.fileno())
        os.posix_fadvise(weights.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    command = [plumbline, "score", "--model", folder, "--device", "cpu", "--top", "5", "-"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, preexec_fn=before_start, **pipes) as child:
        print(json.dumps(row), file=child.stdin, flush=True)
        scores = json.loads(child.stdout.readline())
        counts = dict(
            line.split(": ") for line in Path(f"/proc/{child.pid}/io").read_text().splitlines()
        )
    if int(counts["read_bytes"]) == 0:
        pytest.skip("needs a temporary folder on a disk")
    return scores, int(counts["read_bytes"])


@contextlib.contextmanager
def memory_limit():
    """A cgroup below our own, in either version."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    mount, file = ("memory", "memory.limit_in_bytes") if "memory" in groups else ("", "memory.max")
    group = Path("/sys/fs/cgroup", mount, groups[mount].lstrip("/"), f"plumbline-{os.getpid()}")
    with contextlib.ExitStack() as cleanup:
        try:
            group.mkdir()
            cleanup.callback(group.rmdir)
            (group / file).write_text(str(LIMIT))
        except OSError as error:
            pytest.skip(f"needs the right to make a cgroup with a memory limit: {error}")
        yield lambda: (group / "cgroup.procs").write_text(str(os.getpid()))


def test_a_checkpoint_of_four_times_the_memory_limit(plumbline, large):
    row = {"token_ids": list(range(600)), "answer_ids": list(range(20))}
    with memory_limit() as enter:
        scores, read = score_from_disk(plumbline, large, row, enter)
    assert [scores] == score(plumbline, large, [row], "--device", "cpu")
    print(f"read {read >> 20} MiB within {LIMIT >> 20} MiB")
    assert read > 2 * LIMIT


def test_experts_that_no_token_chose_are_not_read(plumbline, large):
    _, read = score_from_disk(plumbline, large, {"token_ids": [7]})
    print(f"read {read >> 20} MiB")
    assert read < (large / "model.safetensors").stat().st_size / 2


@pytest.mark.slow
def test_a_prompt_of_262144_tokens(plumbline, tmp_path):
    narrow = {
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 16,
    }
    save_random(tmp_path, "qwen3", "bfloat16", narrow | {"max_position_embeddings": 300_000})
    assert_matches(plumbline, tmp_path, shapes=[(262_136, 8)])
