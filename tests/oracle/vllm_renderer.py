"""Runs in vLLM's environment, and makes prompts as its chat route does, without an engine.

Each line of input has the arguments of one of the functions below, and gets its result as a line.
"""

import asyncio
import base64
import json
import os
import sys

# vLLM logs to standard output.
ANSWERS = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
HARMONY_RANKS = 199_998


def save_ranks(ranks):
    """Writes gpt-oss's vocabulary, which vLLM's Harmony package holds, to this file."""
    from vllm.entrypoints.openai.parser.harmony_utils import get_encoding

    decode = get_encoding()._inner.decode_bytes
    with open(ranks, "w") as file:
        for rank in range(HARMONY_RANKS):
            print(base64.b64encode(bytes(decode([rank]))).decode(), rank, file=file)


def by_mistral_common(tekken, requests):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    encode = MistralTokenizer.from_file(tekken).encode_chat_completion
    return [{"ids": encode(ChatCompletionRequest.from_openai(**it)).tokens} for it in requests]


async def render(model, requests, flags):
    """For each request its `ids`, or vLLM's `error`."""
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.model_executor.models import registry
    from vllm.renderers import renderer_from_config
    from vllm.renderers.online_renderer import OnlineRenderer

    # It would start a new interpreter to look at each architecture.
    registry._run_in_subprocess = lambda inspect: inspect()
    arguments = EngineArgs(model=model, max_model_len=131_072, dtype="bfloat16", **flags)
    config = arguments.create_model_config()
    online = OnlineRenderer(
        config,
        renderer_from_config(VllmConfig(model_config=config)),
        request_logger=None,
        chat_template=None,
        chat_template_content_format="auto",
        enable_auto_tools=True,
    )
    rows = []
    for request in requests:
        try:
            _, [prompt] = await online.render_chat(ChatCompletionRequest(**request))
            rows.append({"ids": prompt["prompt_token_ids"]})
        except Exception as error:
            rows.append({"error": repr(error)})
    return rows


if __name__ == "__main__":
    for job in map(json.loads, sys.stdin):
        if "model" in job:
            answer = asyncio.run(render(**job))
        else:
            answer = save_ranks(**job) if "ranks" in job else by_mistral_common(**job)
        print(json.dumps(answer), file=ANSWERS, flush=True)
