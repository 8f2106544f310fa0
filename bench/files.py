"""What the guard would do to real source and data files, if a model wrote them.

    python bench/files.py target/debug/plumbline FOLDER... [--tuning]

Each text file of 300 bytes to 128 KiB is played to `plumbline scan`: in a code fence and as a tool
call's arguments, each whole and cut by a token limit at a random place. Half of the files, chosen
by their hash, are for tuning, and the other half is measured. Exits with 1 if any is harmed.
"""

import argparse
import hashlib
import json
import random
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from servers import Json

SIZES = range(300, (128 << 10) + 1)


def texts(folders: list[Path], is_tuning: bool) -> Iterator[tuple[Path, str]]:
    seen = set()
    for path in sorted(path for folder in folders for path in folder.rglob("*")):
        if path.suffix == ".pyc" or not path.is_file() or path.stat().st_size not in SIZES:
            continue
        content = path.read_bytes()
        digest = hashlib.sha256(content).digest()
        if digest in seen or b"\0" in content or (digest[0] % 2 == 0) != is_tuning:
            continue
        seen.add(digest)
        try:
            yield path, content.decode()
        except UnicodeDecodeError:
            continue


def rows(path: Path, text: str) -> Iterator[Json]:
    arguments = json.dumps({"path": path.name, "content": text}, ensure_ascii=False)
    forms = {"content": f"```\n{text}\n```", "tool_arguments": arguments}
    for channel, answer in forms.items():
        cut = answer[: random.Random(answer).randrange(1, len(answer))]
        for finish, played in [("stop", answer), ("length", cut)]:
            row = {"text": played, "channel": channel, "finish_reason": finish}
            yield {"id": [channel, finish, str(path), len(played)], **row}


def findings(result: Json) -> Iterator[str]:
    _, finish, _, length = result["id"]
    yield "files"
    if result["suspect_at"] is not None:
        yield "suspected"
    if result["waits_at"] is not None:
        yield "held for the proof"
    if result["proven_at"] is not None:
        is_at_limit = finish == "length" and result["proven_at"] == length
        yield "cut while looking endless" if is_at_limit else "harmed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--tuning", action="store_true", help="play the other half")
    args = parser.parse_args()
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    with tempfile.TemporaryFile("w+") as results:
        command = [args.binary, "scan", "--jsonl", "-"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=results, text=True) as scan:
            assert scan.stdin
            for path, text in texts(args.folders, args.tuning):
                scan.stdin.writelines(json.dumps(row) + "\n" for row in rows(path, text))
        if scan.returncode > 1:
            return 2
        results.seek(0)
        for result in map(json.loads, results):
            channel, finish, name, _ = result["id"]
            found = list(findings(result))
            counts[f"{channel}, {'whole' if finish == 'stop' else 'cut'}"].update(found)
            if "harmed" in found:
                print(f"harmed at {result['proven_at']}: {name}")
    for form, count in counts.items():
        files = count.pop("files")
        shares = (f"{name} {n} ({n / files:.2%})" for name, n in sorted(count.items()))
        print(f"{form}: {files} files,", ", ".join(shares))
    return int(any(count["harmed"] for count in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
