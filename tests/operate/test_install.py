"""The ways to get the binary: `cargo install`, and the release archive with its completions."""

import hashlib
import os
import subprocess
import tarfile
import tomllib
from pathlib import Path

import pytest
from manifests import ROOT, run

from servers import START_SECONDS

VERSION = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
RELEASE = ROOT / "scripts/release"


def output(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options).stdout


def unpacked(archive, folder):
    digest, name = Path(f"{archive}.sha256").read_text().split()
    assert (digest, name) == (hashlib.sha256(archive.read_bytes()).hexdigest(), archive.name)
    with tarfile.open(archive) as tar:
        assert {(member.uid, member.gid) for member in tar} == {(0, 0)}
        tar.extractall(folder, filter="data")
    return folder / archive.name.removesuffix(".tar.gz")


def test_the_archive_has_what_a_user_needs(plumbline, tmp_path):
    archive = Path(output(RELEASE, "--binary", plumbline, "to here", cwd=tmp_path).strip())
    folder = unpacked(archive, tmp_path)

    assert sorted(archive.parent.iterdir()) == [archive, Path(f"{archive}.sha256")]
    assert archive.parent.name == "to here" and folder.name.startswith(f"plumbline-{VERSION}-")
    assert output("./plumbline", "--version", cwd=folder) == f"plumbline {VERSION}\n"
    output("./plumbline", "config", "check", "plumbline.example.toml", cwd=folder)
    assert "Apache License" in (folder / "LICENSE").read_text()
    scripts = {file.name: file.read_text() for file in (folder / "completions").iterdir()}
    assert scripts.keys() == {"plumbline.bash", "plumbline.fish", "_plumbline"}
    assert all("gpu-memory" in script for script in scripts.values())


@pytest.mark.parametrize("args", [["--binary"], ["--binary", "missing"], ["--fast"], ["a", "b"]])
def test_the_script_refuses_bad_arguments_before_it_builds(args, tmp_path):
    done = subprocess.run([RELEASE, *args], capture_output=True, text=True, cwd=tmp_path)

    assert done.returncode == 2 and done.stderr.startswith("error: ")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("line", "offered"),
    [("plumbline ser", "serve"), ("plumbline serve --back", "--backend")],
)
def test_bash_completes_commands_and_flags(plumbline, line, offered):
    script = f"""{output(plumbline, "completions", "bash")}
        COMP_WORDS=({line}) COMP_CWORD={line.count(" ")}
        _plumbline plumbline "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"
        echo "${{COMPREPLY[@]}}"
    """

    assert run("bash", input=script).stdout.split() == [offered]


@pytest.mark.slow
@pytest.mark.real
@pytest.mark.usefixtures("test_data")
def test_both_installs_run_the_demo_outside_the_checkout(tmp_path):
    # One folder, so that the dependencies are compiled once.
    target = Path(os.environ.get("CARGO_TARGET_DIR") or ROOT / "target").resolve()
    options = {"cwd": tmp_path, "env": os.environ | {"CARGO_TARGET_DIR": str(target)}}

    install = ["install", "--locked", f"--git={ROOT.as_uri()}", f"--root={tmp_path}", "plumbline"]
    output("cargo", *install, **options)
    archive = Path(output(RELEASE, "dist", **options).strip())

    for binary in (tmp_path / "bin/plumbline", unpacked(archive, tmp_path) / "plumbline"):
        story = output(binary, "demo", cwd=tmp_path, timeout=START_SECONDS)
        assert "rescued from a loop" in story and "a mismatch" in story
        assert "the call get_weather" in story
