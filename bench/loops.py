"""How many labelled answers the guard suspects, of the loops and of the healthy ones.

    python bench/loops.py target/debug/plumbline ANSWERS.jsonl [--tuning]

Rows have `id`, `label`, `kind`, `prompt` and `text`. Half of them, chosen by a hash of the id, are
for tuning, and the other half is measured.
"""

import argparse
import hashlib
import json
import subprocess
from collections import Counter
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("answers", type=Path)
    parser.add_argument("--tuning", action="store_true", help="play the other half")
    args = parser.parse_args()
    with args.answers.open(newline="\n") as lines:
        rows = [
            row
            for row in map(json.loads, lines)
            if (hashlib.md5(row["id"].encode()).digest()[0] % 2 == 0) == args.tuning
        ]
    played = "".join(json.dumps(row) + "\n" for row in rows)
    command = [args.binary, "scan", "--jsonl", "-"]
    scanned = subprocess.run(command, input=played, stdout=subprocess.PIPE, text=True, check=False)
    counts: Counter[tuple[str, str]] = Counter()
    for row, line in zip(rows, scanned.stdout.splitlines(), strict=True):
        result = json.loads(line)
        levels = [it for it in ("suspect", "certain", "proven") if result[f"{it}_at"] is not None]
        groups = ["healthy"] if row["label"] == "healthy" else ["loops", f"loops, {row['kind']}"]
        counts.update((group, level) for group in groups for level in ["all", *levels])
    for (group, level), count in sorted(counts.items()):
        print(f"{group}: {level} {count} ({count / counts[group, 'all']:.1%})")


if __name__ == "__main__":
    main()
