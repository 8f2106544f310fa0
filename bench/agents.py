"""False alarms of the checks for broken answers, on published agent runs and on real files.

    python bench/agents.py target/release/plumbline TAU_BENCH SWE_AGENT [FOLDER...] [OPTIONS]

TAU_BENCH and SWE_AGENT are checkouts of sierra-research/tau-bench and SWE-agent/SWE-agent. Each of
their models' turns is played through the proxy, as the answer to the conversation before it.
The folders' files are those that `files.py` measures.
"""

import argparse
import ast
import json
import random
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from tokenizers import Tokenizer

from files import texts
from servers import Json, Proxy, post, serve, table

# A request, and the message that answers it.
Turn = tuple[Json, Json]


class Backend(BaseHTTPRequestHandler):
    """Answers every request with `message`."""

    message: Json

    def do_GET(self) -> None:
        self.reply({"data": [{"id": "model"}]})

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        finish = "tool_calls" if self.message.get("tool_calls") else "stop"
        self.reply({"choices": [{"index": 0, "message": self.message, "finish_reason": finish}]})

    def reply(self, body: Json) -> None:
        self.send_response_only(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


def turns_of(messages: list[Json], fields: Json) -> Iterator[Turn]:
    known = ("role", "content", "tool_calls", "tool_call_id")
    plain = [{key: it[key] for key in known if it.get(key) is not None} for it in messages]
    for place, message in enumerate(plain):
        if message["role"] == "assistant":
            yield {"messages": plain[:place], **fields}, message


def tau_tools(folder: Path) -> Iterator[Json]:
    """Each tool's file has a `get_info` that returns its definition as a literal."""
    for path in sorted(folder.glob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef) and node.name == "get_info":
                last = node.body[-1]
                assert isinstance(last, ast.Return) and last.value
                yield ast.literal_eval(last.value)


def tau_bench(checkout: Path) -> Iterator[Turn]:
    tools = list(tau_tools(checkout / "tau_bench/envs/airline/tools"))
    for run in json.loads((checkout / "historical_trajectories/gpt-4o-airline.json").read_text()):
        yield from turns_of(run["traj"], {"tools": tools})


def as_structured_output(turns: Iterable[Turn]) -> Iterator[Turn]:
    """Each call's arguments as an answer's text, under its tool's schema."""
    for request, message in turns:
        schemas = {it["function"]["name"]: it["function"]["parameters"] for it in request["tools"]}
        for call in message.get("tool_calls", []):
            schema = {"name": "answer", "schema": schemas[call["function"]["name"]]}
            asked = {"type": "json_schema", "json_schema": schema}
            yield asking(response_format=asked), saying(call["function"]["arguments"])


def swe_agent(checkout: Path) -> Iterator[Turn]:
    """These runs don't keep their tools' definitions, so a call's name and schema go unchecked."""
    for path in sorted(checkout.rglob("*.traj")):
        yield from turns_of(json.loads(path.read_text()).get("history", []), {})


def asking(**fields: object) -> Json:
    return {"messages": [{"role": "user", "content": "Write it out."}], **fields}


def saying(content: str) -> Json:
    return {"role": "assistant", "content": content}


def real_files(folders: list[Path]) -> dict[str, Iterator[Turn]]:
    field = {"type": "string"}
    schema = {"type": "object", "properties": {"path": field, "content": field}}
    tool = {"name": "write_file", "parameters": schema, "strict": True}
    offered = asking(tools=[{"type": "function", "function": tool}])

    def written(path: Path, text: str) -> Turn:
        call = {"name": "write_file", "arguments": json.dumps({"path": path.name, "content": text})}
        calls = [{"id": "call_1", "type": "function", "function": call}]
        return offered, {"role": "assistant", "tool_calls": calls}

    def under_a_format() -> Iterator[Turn]:
        for path, text in texts(folders, is_tuning=False):
            with suppress(ValueError):
                if path.suffix == ".json" and isinstance(json.loads(text), dict):
                    yield asking(response_format={"type": "json_object"}), saying(text)

    return {
        "files, fenced": ((offered, saying(f"```\n{it}\n```")) for _, it in texts(folders, False)),
        "files, as a call": (written(*file) for file in texts(folders, is_tuning=False)),
        "JSON files, as JSON": under_a_format(),
    }


def healthy_answers(path: Path) -> Iterator[Turn]:
    for row in map(json.loads, path.read_text().splitlines()):
        if row["label"] == "healthy" and row["text"].strip():
            yield {"messages": [{"role": "user", "content": row["prompt"]}]}, saying(row["text"])


def random_tokens(path: Path) -> dict[str, list[Turn]]:
    """These are the only answers that should raise an alarm."""
    tokenizer, draws = Tokenizer.from_file(str(path)), random.Random(2718)
    mixed = range(tokenizer.get_vocab_size(with_added_tokens=False))
    english = [id for id in mixed if tokenizer.decode([id]).isascii()]
    return {
        f"100 random tokens, {name}": [
            (asking(), saying(tokenizer.decode(draws.choices(ids, k=100)))) for _ in range(500)
        ]
        for name, ids in [("mixed", mixed), ("English", english)]
    }


def alarms(proxy: Proxy) -> Counter[str]:
    return Counter(proxy.status()["backends"][0]["broken"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("binary", "tau_bench", "swe_agent"):
        parser.add_argument(name, type=Path)
    parser.add_argument("folders", type=Path, nargs="*")
    parser.add_argument("--answers", type=Path, help="labelled answers, as `scan` reads them")
    parser.add_argument(
        "--tokenizer", type=Path, help="a tokenizer.json to draw random tokens from"
    )
    args = parser.parse_args()
    sets: dict[str, Iterable[Turn]] = {
        "tau-bench": tau_bench(args.tau_bench),
        "tau-bench's arguments, as JSON": as_structured_output(tau_bench(args.tau_bench)),
        "SWE-agent": swe_agent(args.swe_agent),
        **real_files(args.folders),
        **({"healthy answers": healthy_answers(args.answers)} if args.answers else {}),
        **(random_tokens(args.tokenizer) if args.tokenizer else {}),
    }
    Backend.message = saying("Hello.")
    with HTTPServer(("127.0.0.1", 0), Backend) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        config = table("[backends]", name="player", url=f"http://127.0.0.1:{server.server_port}")
        # So that every answer is asked for once.
        config += table("admission", enabled=False) + table("guard", on_loop="off")
        with serve(args.binary, config) as proxy:
            for name, turns in sets.items():
                before, answers, calls = alarms(proxy), 0, 0
                for request, Backend.message in turns:
                    post(f"{proxy.url}/v1/chat/completions", request | {"temperature": 0})
                    answers += 1
                    calls += len(Backend.message.get("tool_calls", []))
                found = dict(alarms(proxy) - before)
                print(f"{name}: {answers} answers, {calls} calls, alarms {found}", flush=True)


if __name__ == "__main__":
    main()
