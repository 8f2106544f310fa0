"""Templates that Plumbline has never seen, rendered beside transformers.

To add a case, append `{"template": ...}` to jinja/tests/semantics.jsonl and run this file
as a script: it fills in what transformers gives.
"""

import copy
import json
import random
import subprocess
import warnings
from datetime import datetime
from pathlib import Path
from unittest.mock import patch

import pytest
from tokenizers import Tokenizer, models
from transformers.utils.chat_template_utils import render_jinja_template

CASES = Path(__file__).parents[2] / "jinja/tests/semantics.jsonl"
MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
DATA = {
    "d": {"b": 1, "a": [1, 2.5, None], "items": "own", "É": {"x": "it's <b>"}},
    "rows": [{"k": "b", "n": 2}, {"k": "A", "n": 1}, {"k": "a", "n": 2, "z": None}],
    "s": " Ünï cödé\u3000a,b\n\nß 'q' \x1f",
}

ATOMS = r"""0 1 2 -1 3 7 10 255 0.0 0.5 2.5 -1.5 1e-7 1e16 123456.789 true false none missing s d
rows d.a rows[0] '' 'a' 'ab' ',' 'k' 'n' 'A-b' '12' '1.5' '%s' '%5.2f' '{}' '{:>6}' '<&>' '\n'
'a\nb\n' [] [3,1,2] ['b','A','a'] [[1,2],[3,4]] () (1,) ('a','b') {} {'a':1} {1:2} range(3)
d.items() d.keys() ('<'|safe)""".split()  # noqa: SIM905
OPERATORS = "+ - * / // % ~ == != < <= > >= in and or".split() + ["not in"]  # noqa: SIM905
FILTERS = """abs batch capitalize center count default dictsort e first float format groupby indent
int items join last length list lower max min reject replace reverse round safe select slice sort()
string sum title tojson trim truncate unique upper wordcount urlencode attr
map('upper') map('int') map(attribute='k') map(attribute='z',default=0) select('odd')
selectattr('z') rejectattr('z','defined') selectattr('k','eq','a') sort(attribute='n,k')
sort(reverse=true) tojson(indent=2) tojson(sort_keys=true) round(1,'floor')""".split()  # noqa: SIM905
METHODS = """strip lstrip rstrip split rsplit partition rpartition startswith endswith
find rfind index count replace join lower upper title capitalize swapcase center ljust zfill format
removeprefix isdigit isalpha isspace islower istitle get items keys values copy
append""".split()  # noqa: SIM905
TESTS = """defined none string number integer float boolean mapping sequence iterable callable odd
true lower escaped divisibleby(2) in(d) gt(1)""".split()  # noqa: SIM905


def oracle(template):
    """What transformers renders, or None if it raises."""
    with (
        patch("transformers.utils.chat_template_utils.datetime") as clock,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        clock.now.return_value = datetime(2026, 1, 5, 15, 4, 9)
        data = copy.deepcopy(DATA)  # `indent` appends to a list before it fails on it.
        try:
            texts, _ = render_jinja_template(
                [MESSAGES], chat_template=template, add_generation_prompt=True, **data
            )
        except Exception:
            return None
    return texts[0]


def recomputed():
    rows = [json.loads(line) for line in CASES.read_bytes().splitlines()]
    return rows, [{"template": r["template"], "text": oracle(r["template"])} for r in rows]


def test_the_rust_tests_expect_what_transformers_gives():
    stored, fresh = recomputed()
    assert stored == fresh


def expression(rng, depth):
    if depth == 0:
        return rng.choice(ATOMS)

    def inner():
        return expression(rng, rng.randrange(depth))

    def arguments():
        return ", ".join(rng.choices(ATOMS, k=rng.choice([0, 0, 0, 1, 1, 1, 2])))

    def filtered():
        name = rng.choice(FILTERS)
        return f"({inner()})|{name}" + ("" if "(" in name else f"({arguments()})")

    def bound():
        return rng.choice(["", "", "0", "1", "2", "-1", "-2", "9", "-9"])

    return rng.choice(
        [
            lambda: f"{inner()} {rng.choice(OPERATORS)} {inner()}",
            lambda: f"({inner()}).{rng.choice(METHODS)}({arguments()})",
            lambda: f"s.{rng.choice(METHODS)}({arguments()})",
            lambda: f"({inner()} is {rng.choice(TESTS)})",
            lambda: f"({inner()})[{inner()}]",
            lambda: f"({inner()} if s else 0)[{bound()}:{bound()}:{bound()}]",
            lambda: f"({inner()} if {inner()} else {inner()})",
            lambda: f"[{inner()}, {{'k': not {inner()}}}]",
            lambda: f"{filtered()}|list",
            filtered,
            filtered,
        ]
    )()


def statements(rng, depth):
    """Nested tags with every kind of white space control, which read and assign a few names."""

    def space():
        return "".join(rng.choices([" ", "\n", "\t", "x", "\r\n"], k=rng.randrange(3)))

    def tag(inside, marks="%%"):
        left, right = rng.choices(["", "", "-", "+"], k=2)
        return f"{space()}{{{marks[0]}{left} {inside} {right}{marks[1]}}}{space()}"

    def block(opening, closing):
        return tag(opening) + statements(rng, depth - 1) + tag(closing)

    a, b = rng.choices(["x", "y", "add_generation_prompt"], k=2)
    forms = [
        lambda: f"{space()}{{{{ {a} }}}}",
        lambda: f"{{{{- {a} -}}}}{space()}",
        lambda: tag(f"set {a} = {rng.choice([b, str(rng.randrange(9))])}"),
        lambda: tag("note", "##"),
        lambda: block(f"if {a}", "else") + tag(f"set {b} = 0") + tag("endif"),
        lambda: block(f"for {a} in [7, 8]", "endfor"),
        lambda: block(f"with {a} = {b}", "endwith"),
        lambda: block(f"set {a}", "endset"),
        lambda: block("filter upper", "endfilter"),
        lambda: block(f"macro m({a}=5)", "endmacro") + tag(f"set {b} = 6") + "{{ m() }}",
    ]
    first = rng.choice(forms if depth else forms[:4])()
    return first + (statements(rng, depth) if rng.random() < 0.6 else "")


def render(plumbline, folder, template, cases=1):
    """Renders the template once for each value of its variable `case`."""
    Tokenizer(models.BPE()).save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_bytes(template.encode())
    requests = "\n".join(
        json.dumps({"messages": MESSAGES, "chat_template_kwargs": {"case": n, **DATA}})
        for n in range(cases)
    )
    command = [plumbline, "render", "--model", folder, "--as-is", "--jsonl", "-"]
    output = subprocess.run(command, input=requests.encode(), capture_output=True, check=True)
    return [json.loads(line) for line in output.stdout.splitlines()]


def test_random_statements_match(plumbline, tmp_path):
    rng = random.Random(0)
    templates = [statements(rng, 2) for _ in range(300)]
    wrong = [t for t in templates if render(plumbline, tmp_path, t)[0].get("text") != oracle(t)]
    assert not wrong, min(wrong, key=len)


@pytest.mark.parametrize("seed", range(2))
def test_random_expressions_match_or_are_refused(plumbline, tmp_path, seed):
    rng = random.Random(seed)
    templates = [f"{{{{ {expression(rng, 3)} }}}}" for _ in range(1500)]
    branches = (f"{{% if case == {n} %}}{t}{{% endif %}}" for n, t in enumerate(templates))
    rows = render(plumbline, tmp_path, "".join(branches), len(templates))

    wrong, refused, rendered = [], [], 0
    for template, row in zip(templates, rows, strict=True):
        expected = oracle(template)
        if expected is not None and " at 0x" in expected.lower():
            expected = None  # A memory address is no prompt.
        rendered += expected is not None
        if row.get("text") != expected:
            (wrong if "text" in row else refused).append((template, expected, row))
    assert not wrong
    assert rendered > len(templates) / 4
    assert len(refused) < rendered / 25, refused


if __name__ == "__main__":
    rows = (json.dumps(row, ensure_ascii=False) + "\n" for row in recomputed()[1])
    CASES.write_text("".join(rows), encoding="utf-8")
