"""Counts a program's instructions and cache misses, in Valgrind's model of a core."""

import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

MEASURES = {
    "instructions": ["Ir"],
    "misses of code": ["I1mr"],
    "misses of data": ["D1mr", "D1mw"],
}
CACHES = ["--cache-sim=yes", "--I1=32768,8,64", "--D1=32768,8,64", "--LL=1048576,16,64"]


@dataclass
class Counted:
    program: Path

    def totals(self) -> list[int]:
        """Each of the measures, over all of its processes that have exited."""
        totals = dict.fromkeys(MEASURES, 0)
        for file in self.program.parent.glob("counts.*"):
            lines = dict(line.partition(": ")[::2] for line in file.read_text().splitlines())
            counts = dict(zip(lines["events"].split(), lines["summary"].split(), strict=True))
            for measure, events in MEASURES.items():
                totals[measure] += sum(int(counts[event]) for event in events)
        return list(totals.values())


@contextmanager
def counting(program: str | Path) -> Iterator[Counted]:
    """Gives a script to run in the program's place."""
    with tempfile.TemporaryDirectory() as folder:
        # nginx's worker runs as another user.
        Path(folder).chmod(0o1777)
        output = f"--cachegrind-out-file={folder}/counts.%p"
        command = shlex.join(["valgrind", "-q", "--tool=cachegrind", *CACHES, output, str(program)])
        script = Path(folder, "run")
        script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        script.chmod(0o755)
        yield Counted(script)
