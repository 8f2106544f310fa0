"""How many labelled answers the guard suspects, of the loops and of the healthy ones.

    python bench/loops.py target/debug/plumbline ANSWERS.jsonl

Rows have `id`, `label`, `kind`, `prompt` and `text`.
"""

import argparse
import json
import subprocess
from collections import Counter
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("answers", type=Path)
    args = parser.parse_args()
    with args.answers.open(newline="\n") as lines:
        rows = list(map(json.loads, lines))
    command = [args.binary, "scan", "--jsonl", args.answers]
    scanned = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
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
