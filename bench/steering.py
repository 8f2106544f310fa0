"""The least steering that gives a good continuation from a loop's onset, on real llama-server.

    PLUMBLINE_TEST_DATA=... python bench/steering.py [--loops N] [--answers FILE]

Greedy answers that loop under a wrong RoPE base are cut after the block's first copy and continued
by prefill, on that server and on a healthy one. Loops score high under the healthy weights, so
logprobs and lengths are of the loop-free continuations only.
"""

import argparse
import functools
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from answers import client, has_loop, repeats, tokens
from rescue import MAX_TOKENS, PROMPTS
from servers import MODEL, Server, real_server, spoilt

# A bridge is a repeat penalty for only so many tokens.
BRIDGES = [(1.3, 1), (1.3, 4), (1.3, 16), (2.0, 1), (2.0, 4)]
SLOTS = 60

tokenizer = functools.cache(lambda: AutoTokenizer.from_pretrained(MODEL))
reference = functools.cache(lambda: AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"))


@dataclass(frozen=True)
class Draft:
    prompt: str
    text: str = ""
    finished: bool = False


def extend(server: Server, draft: Draft, limit: int = MAX_TOKENS, **steer: Any) -> Draft:
    """Up to `limit` more tokens. Streams, to leave a loop early and not get the prefix echoed."""
    text, limit = draft.text, min(limit, MAX_TOKENS - len(tokens(draft.text)))
    if draft.finished or limit <= 0:
        return draft
    messages = [{"role": "user", "content": draft.prompt}]
    messages += [{"role": "assistant", "content": text}] if text else []
    request = {"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": limit}
    with (
        client(server) as api,
        api.chat.completions.create(**request, stream=True, extra_body=steer) as chunks,
    ):
        for count, chunk in enumerate(chunks, 1):
            text += chunk.choices[0].delta.content or ""
            if count % 8 == 0 and has_loop(text):
                break
    return Draft(draft.prompt, text, chunk.choices[0].finish_reason == "stop")


def onset(loop: Draft) -> tuple[Draft, int]:
    """The answer as far as the block's first copy, and the token that would start the repeat."""
    ids = tokens(loop.text)
    found = next(it for it in repeats(loop.text) if it.is_loop)
    period, run = found.period, found.tokens - found.period
    second = next(
        at
        for at in range(period, len(ids))
        if ids[at : at + run] == ids[at - period : at - period + run]
    )
    texts = {at: tokenizer().decode(ids[:at]) for at in range(second, second + period)}
    cut = next((at for at in texts if texts[at].endswith((".", "!", "?", "\n"))), second)
    return Draft(loop.prompt, texts[cut]), ids[cut]


def bridges(server: Server, slot: int, loop: Draft) -> dict[str, Draft]:
    """By method, the answer up to where the client's own settings take over."""
    prefix, repeat = onset(loop)
    # A slot of its own keeps the prefix cached from one method to the next.
    steered = functools.partial(extend, server, prefix, id_slot=slot)
    found = {"none": prefix}
    for penalty, limit in BRIDGES:
        found[f"{penalty} for {limit}"] = steered(limit, repeat_penalty=penalty, repeat_last_n=1024)
    return found | {"ban for 1": steered(1, logit_bias=[[repeat, False]])}


def continuations(server: Server, loops: list[Draft]) -> list[dict[str, Draft]]:
    with ThreadPoolExecutor(SLOTS) as pool:
        starts = list(pool.map(functools.partial(bridges, server), range(len(loops)), loops))
        # Decoding is greedy, so methods that built the same bridge can share the rest.
        unique = list(dict.fromkeys(it for start in starts for it in start.values()))
        rest = pool.map(functools.partial(extend, server), unique)
        penalized = functools.partial(extend, server, repeat_penalty=1.3, repeat_last_n=1024)
        throughout = pool.map(penalized, [start["none"] for start in starts])
        wholes = dict(zip(unique, rest, strict=True))
        return [
            {method: wholes[it] for method, it in start.items()} | {"1.3 throughout": whole}
            for start, whole in zip(starts, throughout, strict=True)
        ]


@functools.cache
def logprobs(prefix: Draft, whole: Draft) -> list[float]:
    """Of the tokens after the prefix. The stop counts, so that a forced ending has its price."""
    messages = [{"role": "user", "content": prefix.prompt}]
    head = tokenizer().apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    ids = tokens(head) + tokens(whole.text) + [tokenizer().eos_token_id] * whole.finished
    new = ids[len(tokens(head)) + len(tokens(prefix.text)) :]
    with torch.inference_mode():
        logits = reference()(torch.tensor([ids[:-1]]), logits_to_keep=len(new)).logits[0]
    return list(logits.log_softmax(-1)[range(len(new)), new].tolist())


def report(setting: str, loops: list[Draft], results: list[dict[str, Draft]]) -> None:
    print(f"{setting:<16} no loop  finished  logprob  tokens")
    for method in results[0]:
        pairs = [(onset(loop)[0], it[method]) for loop, it in zip(loops, results, strict=True)]
        clean = [(prefix, whole) for prefix, whole in pairs if not has_loop(whole.text)]
        scores = [score for pair in clean for score in logprobs(*pair)]
        finished = sum(whole.finished for _, whole in clean)
        row = f"  {method:<14} {len(clean) / len(loops):7.0%} {finished / len(loops):9.0%}"
        if clean:
            row += f" {sum(scores) / len(scores):8.2f} {len(scores) / len(clean):7.0f}"
        print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loops", type=int, default=20, help="continue at most this many")
    parser.add_argument("--answers", type=Path, default=os.devnull, help="save them as JSON lines")
    args = parser.parse_args()
    if not os.environ.get("PLUMBLINE_TEST_DATA"):
        parser.error("set PLUMBLINE_TEST_DATA")
    data = Path(os.environ["PLUMBLINE_TEST_DATA"])
    torch.set_num_threads(1)
    drafts = [Draft(prompt) for prompt in PROMPTS.read_text().splitlines()]
    slots = ["--parallel", str(SLOTS), "--ctx-size", str(512 * SLOTS), "--cache-ram", "0"]

    with (
        args.answers.open("w") as saved,
        spoilt(data, "rope") as checkpoint,
        real_server(data, "llamacpp", checkpoint, *slots) as faulty,
        real_server(data, "llamacpp", MODEL, *slots) as healthy,
        ThreadPoolExecutor(SLOTS) as pool,
    ):
        direct = pool.map(functools.partial(extend, faulty), drafts)
        loops = [it for it in direct if has_loop(it.text)][: args.loops]
        if not loops:
            raise SystemExit("nothing looped, so nothing was measured")
        print(f"{len(loops)} loops", flush=True)
        runs = pool.map(continuations, [faulty, healthy], [loops, loops])
        for setting, results in zip(["faulty", "healthy"], runs, strict=True):
            for result in results:
                for method, draft in result.items():
                    row = {"run": setting, "method": method, **asdict(draft)}
                    print(json.dumps(row), file=saved)
            report(setting, loops, results)


if __name__ == "__main__":
    main()
