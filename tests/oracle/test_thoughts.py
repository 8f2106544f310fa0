"""A thought that is cut goes on in the very prompt that transformers renders for it."""

import json
import threading
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import servers
from servers import table

USER = {"role": "user", "content": "How many steps has the lighthouse?"}
BEGUN, THOUGHT = "The keeper counted", "The keeper counted them twice."
ANSWER = {"role": "assistant", "reasoning_content": THOUGHT, "content": "It has 214."}
CALL = {"type": "function", "function": {"name": "log", "arguments": {}}}
THINK = ("<think>", "</think>")
# Each template's tags, and the form in which it shows a finished thought. Some show none.
TEMPLATES = {
    "qwen3": (THINK, ANSWER),
    "qwen3.5": (THINK, ANSWER),
    "glm4.5": (THINK, ANSWER),
    "glm4.7-flash": (THINK, ANSWER),
    "kimi-k2-thinking": (THINK, None),
    "nemotron3-nano": (THINK, ANSWER),
    "deepseek-v3.1": (THINK, None),
    "deepseek-r1-distill": (THINK, None),
    "seed-oss": (("<seed:think>", "</seed:think>"), ANSWER),
    "gemma4": (("<|channel>", "<channel|>"), ANSWER | {"tool_calls": [CALL]}),
    "gpt-oss": (("<|channel|>", "<|end|>"), ANSWER | {"thinking": THOUGHT}),
    "ministral3": (
        ("[THINK]", "[/THINK]"),
        {"role": "assistant", "content": [{"type": "thinking", "thinking": THOUGHT}]},
    ),
}
THINKING = {"enable_thinking": True, "thinking": True}


def tokenizer_of(template, tags):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({letter: id for id, letter in enumerate(letters)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_tokens(list(tags))
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, chat_template=template, bos_token="<s>", eos_token="</s>"
    )


def rendered(tokenizer, request):
    goes_on = request.get("continue_final_message", False)
    return tokenizer.apply_chat_template(
        request["messages"],
        tokenize=False,
        add_generation_prompt=request.get("add_generation_prompt", True),
        continue_final_message=goes_on,
        **request.get("chat_template_kwargs", {}),
    )


@contextmanager
def vllm(tokenizer, tags, prompts, *, takes_ids, is_cut=False):
    """Makes its prompts as vLLM does, and notes in `prompts` those that ask our question."""

    def ids_of(request):
        forced = request.get("kv_transfer_params", {}).get("prompt_token_ids")
        text = request["prompt"] if "prompt" in request else rendered(tokenizer, request)
        return forced if forced and takes_ids else tokenizer.encode(text, add_special_tokens=False)

    class Server(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply({"data": [{"id": "m", "owned_by": "vllm"}]})

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            try:
                ids = ids_of(request)
            except Exception:
                return self.send_error(400)
            prompt, usage = tokenizer.decode(ids), {"prompt_tokens": len(ids)}
            usage |= {"completion_tokens": 1, "total_tokens": len(ids) + 1}
            if not request.get("stream"):
                choice = {"index": 0, "message": {"content": "Yes."}, "finish_reason": "stop"}
                return self.reply({"tokens": ids, "choices": [choice], "usage": usage})
            deltas = [{"content": " more"}]
            if USER["content"] in prompt:
                prompts.append(prompt)
                deltas = [{"reasoning": THOUGHT.removeprefix(BEGUN * (BEGUN in prompt))}, *deltas]
            elif prompt.rfind(tags[0]) > prompt.rfind(tags[1]) and "One, two" not in prompt:
                deltas = [{"reasoning": " more"}]
            choices = [{"index": 0, "delta": delta} for delta in deltas]
            choices[-1]["finish_reason"] = "stop"
            choices = [{"index": 0, "delta": {"reasoning": BEGUN}}] if is_cut else choices
            events = (json.dumps({"choices": [choice], "usage": usage}) for choice in choices)
            self.send("text/event-stream", "".join(f"data: {event}\n\n" for event in events))

        def reply(self, body):
            self.send("application/json", json.dumps(body))

        def send(self, kind, text):
            self.send_response_only(200)
            self.send_header("content-type", kind)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("way", ["the model's ids", "the server's ids", "no ids"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_thought_goes_on_in_the_right_prompt_or_not_at_all(
    plumbline, test_data, tmp_path, name, way
):
    tags, finished = TEMPLATES[name]
    tokenizer = tokenizer_of((test_data / f"corpus/templates/{name}.jinja").read_text(), tags)
    tokenizer.save_pretrained(tmp_path)
    request = {"model": "m", "messages": [USER], "chat_template_kwargs": THINKING, "stream": True}
    bare = rendered(tokenizer, request)
    expected = bare + ("" if tags[0] in bare else tags[0]) + BEGUN
    if finished:
        whole = request | {"messages": [USER, finished], "add_generation_prompt": False}
        expected = rendered(tokenizer, whole).partition(THOUGHT)[0] + BEGUN
    config = table("admission", enabled=False) + table("shadow", sample=0)
    config += table("model", source=str(tmp_path)) if way == "the model's ids" else ""

    prompts = []
    with (
        vllm(tokenizer, tags, [], takes_ids=False, is_cut=True) as first,
        vllm(tokenizer, tags, prompts, takes_ids=way != "no ids") as second,
    ):
        config += table("[backends]", url=first) + table("[backends]", url=second, role="fallback")
        with servers.serve(plumbline, config) as proxy:
            url, body = f"{proxy.url}/v1/chat/completions", json.dumps(request).encode()
            stream = servers.DIRECT.open(urllib.request.Request(url, body)).read().decode()

    assert '"rescued":"cut"' in stream
    [prompt] = prompts
    if way == "the model's ids":
        assert prompt == expected
    else:
        # Without the template, the line breaks around a tag are a guess.
        allowed = [expected] if way == "the server's ids" else [expected, bare]
        assert prompt.replace("\n", "") in [it.replace("\n", "") for it in allowed]
