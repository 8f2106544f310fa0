"""Published configs, and published lists of tensors rebuilt as sparse files of full size.

This shows that keys, names, formats and shapes are understood, and no more.
"""

import gzip
import json
import math
import shutil
import subprocess

import pytest

BYTES = {"I64": 8, "I32": 4, "F32": 4, "BF16": 2, "F16": 2}


def write_sparse(path, listing):
    header, end = {}, 0
    for line in gzip.decompress(listing.read_bytes()).decode().splitlines():
        name, dtype, shape = line.split(maxsplit=2)
        start, end = end, end + math.prod(json.loads(shape)) * BYTES.get(dtype, 1)
        header[name] = {"dtype": dtype, "shape": json.loads(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def test_published_checkpoints_load(plumbline, test_data, tmp_path):
    configs = sorted(test_data.glob("corpus/checkpoints/*/config.json"))
    if not configs:
        pytest.skip("needs corpus/checkpoints in the test data")
    failures = {}
    for config in configs:
        folder = shutil.copytree(config.parent, tmp_path / config.parent.name)
        listing = folder / "tensors.txt.gz"
        if listing.exists():
            write_sparse(folder / "model.safetensors", listing)
        command = [plumbline, "score", "--model", folder, "--device", "cpu", "-"]
        done = subprocess.run(command, input="", capture_output=True, text=True, check=False)
        is_whole = done.returncode == 0 and "WARN" not in done.stderr
        if not (is_whole if listing.exists() else "has no weights" in done.stderr):
            failures[folder.name] = done.stderr
        shutil.rmtree(folder)
    assert not failures
