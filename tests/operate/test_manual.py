"""The README's and the manual's commands, files and links.

Commands run as they are written, in a network namespace where the usual ports are free. SmolLM2
stands for the large models, and `plumbline reference` for the servers on ports 8000 and 8001.
"""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from manifests import ROOT, run, tool

from servers import MODEL

PAGES = [ROOT / "README.md", ROOT / "ARCHITECTURE.md", *sorted((ROOT / "docs").glob("*.md"))]
LARGE_MODELS = ["Qwen/Qwen3-8B", "Qwen/Qwen3-32B"]
# These need a GPU, a cluster or a container engine, or are the builds, tests and benchmarks.
NOT_RUN = re.compile(
    r"(\w+=\S+ )*(cargo|python|pytest|source|compute-sanitizer|docker|kubectl|vllm|trtllm-serve"
    r"|cd|tar|sha256sum|scripts/|fuzz/|tests/|\.ci/)"
)
PRELUDE = r"""
set -euo pipefail
start() {
  : >"$1.log"
  "$BINARY" "${@:2}" >>"$1.log" 2>&1 &
  echo $! >"$1.pid"
  until grep -q 'listening on' "$1.log"; do
    kill -0 $! || { cat "$1.log"; return 1; }
    sleep 0.1
  done
}
plumbline() {
  case $1 in
    serve | reference)
      if [[ -e $1.pid ]]; then kill -INT "$(<"$1.pid")"; wait "$(<"$1.pid")"; fi
      start "$1" "$@" ;;
    *) "$BINARY" "$@" ;;
  esac
}
helm() { if [[ $1 == install ]]; then "$HELM" template "${@:2}"; else "$HELM" "$@"; fi; }
systemctl() { :; }
fpath=(. .)
for port in 8000 8001; do
  start $port reference --model Qwen/Qwen3-8B --listen 127.0.0.1:$port
done
"""
# What a page's reader is taken to have running.
EACH_PAGE = "plumbline serve --backend a=http://127.0.0.1:8000 --config quick.toml"


def blocks(page, *languages):
    found = re.findall(r"^( *)```(\w*)\n(.*?)^ *```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [re.sub(f"(?m)^{indent}", "", text) for indent, kind, text in found if kind in languages]


def commands(page):
    """Each command, with the output that the page shows for it."""
    for block in blocks(page, "sh", "console"):
        lines = re.sub(r"\\\n|(?<=\|)\n", " ", block).splitlines()
        if block.startswith("$ "):
            for turn in ("\n" + "\n".join(lines)).split("\n$ ")[1:]:
                command, _, output = turn.partition("\n")
                yield command, output
        else:
            yield from ((line, "") for line in lines if line and not line.startswith("#"))


@pytest.fixture
def desk(tmp_path):
    """A folder with the files that the pages speak of."""
    weights = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    (tmp_path / "Qwen").mkdir()
    for name in LARGE_MODELS:
        (tmp_path / name).symlink_to(weights)
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")
    for folder in [".local/share/bash-completion/completions", ".config/fish/completions"]:
        (tmp_path / folder).mkdir(parents=True)
    files = {
        "plumbline.toml": "\n".join(blocks(ROOT / "docs/getting-started.md", "toml")),
        "quick.toml": "admission.enabled = false",
        "request.json": '{"messages": [{"role": "user", "content": "Hi"}]}',
        "values.yaml": "{image: a, engine: {image: b}, model: {source: c}}",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    return tmp_path, weights.parents[2]


def test_the_commands_run_and_print_what_the_pages_show(plumbline, desk):
    folder, hub = desk
    sandbox = ["--unshare-net", "--unshare-pid", "--die-with-parent", "--dev-bind", "/", "/"]
    if run("bwrap", *sandbox, "true", check=False).returncode != 0:
        pytest.skip("needs network namespaces")
    script, shown, checked = PRELUDE, {}, False
    for page in PAGES:
        runnable = [turn for turn in commands(page) if not NOT_RUN.match(turn[0])]
        script += f"{EACH_PAGE}\n" if runnable else ""
        for command, output in runnable:
            # These take minutes with a real model, and tests/proxy runs them with a tiny one.
            if re.search(r" --(record|baseline) ", command):
                continue
            # Each takes a while, and they differ only in the model's name.
            if re.fullmatch(r"plumbline check --model \S+ --backend \S+", command):
                if checked:
                    continue
                checked = True
            script += f"echo {shlex.quote(f'{page.name}: {command}')}\n"
            if output:
                shown[f"{len(shown)}.out"] = output
                # `scan` exits with 1 when it finds the loop that the page shows.
                script += f"{{ {command}\n}} >{len(shown) - 1}.out || (($? == 1))\n"
            else:
                script += f"{command}\n"
    variables = {"BINARY": str(plumbline), "HELM": tool("helm"), "HOME": str(folder)}
    variables |= {"HF_HUB_CACHE": str(hub), "HF_HUB_OFFLINE": "1", "no_proxy": "*"}

    command = [tool("bwrap"), *sandbox, "--proc", "/proc", "bash", "-c", script]
    subprocess.run(command, cwd=folder, env=os.environ | variables, check=True, timeout=900)

    assert shown
    for name, output in shown.items():
        pattern = ".*".join(map(re.escape, output.strip().split("…")))
        assert re.fullmatch(pattern, (folder / name).read_text().strip(), re.DOTALL), output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_other_commands_name_files_and_targets_that_exist(page):
    manifests = "".join(path.read_text() for path in ROOT.glob("*/Cargo.toml"))
    for command, _ in commands(page):
        for path in re.findall(
            r"(?<!\S)(?:bench|tests|deploy|scripts|fuzz|\.ci)/[\w./-]*", command
        ):
            assert list(ROOT.glob(f"{path.rstrip('/')}*")), command
        if "cargo " in command:
            for name in re.findall(r" (?:-p|--bench|--example) ([\w-]+)", command):
                assert f'name = "{name}"' in manifests, command
            for name in re.findall(r" --test ([\w-]+)", command):
                assert list(ROOT.glob(f"tests/{name}*")) + list(ROOT.glob(f"*/tests/{name}*"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_configurations_are_accepted(plumbline, page):
    for text in blocks(page, "toml"):
        if "[segments]" in text:
            continue  # A model profile.
        # Many are fragments, with no backend or with a rule that names this one.
        text += '\n[[backends]]\nname = "trtllm"\nurl = "http://127.0.0.1:1"\n'
        command = [plumbline, "config", "check", "--syntax-only", "-"]
        assert subprocess.run(command, input=text, text=True).returncode == 0, text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            names = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in names + [f"{name}-1" for name in names if names.count(name) > 1]
