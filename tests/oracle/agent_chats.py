"""Seeded random requests of the kind that agents send: tools, results, reasoning, many turns."""

import json
import random
import string

PROSE = """The file isn't there; I'll look AGAIN in src/main.rs (line 12345). naïve Straße e\u0301
    привет 你好，世界。漢字abc かな مرحبا नमस्ते 🙂 👩\u200d💻 ½ ǅ " \\ {x} null"""
WORDS = [*PROSE.split(), " ", "  ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u2028", "\x1f"]
# A user's text may spell any model's control tokens.
CONTROL_TOKENS = """<|end|> <|start|> <|call|> <|reserved_200013|> [INST] </s> [TOOL_CALLS] <think>
    </think> <｜User｜> ｜DSML｜ <|im_end|>"""
MARKUP = CONTROL_TOKENS.split()
NAMES = ["read_file", "search", "run-tests", "getWeather", "f2"]
KEYS = ["path", "query", "limit", "Zone", "élan", "a b", "type", "items"]


class Chats:
    """Each method draws one thing. `efforts` and `switches` are the settings to draw from."""

    def __init__(self, seed, efforts=(), switches=(), thinks=True, developer=True, mixes=True):
        self.rng = random.Random(seed)
        self.efforts, self.switches = efforts, switches
        self.thinks, self.developer, self.mixes = thinks, developer, mixes

    def maybe(self, share):
        return self.rng.random() < share

    def text(self):
        if self.maybe(0.04):
            return ""
        words = self.rng.choices(WORDS + MARKUP * self.maybe(0.15), k=self.rng.randint(1, 9))
        return self.rng.choice([" ", ""]).join(words)

    def content(self):
        if self.maybe(0.8):
            return self.text()
        return [{"type": "text", "text": self.text()} for _ in range(self.rng.randint(1, 3))]

    def value(self, depth=2):
        kind = self.rng.randrange(5 if depth else 3)
        if kind == 3:
            return [self.value(depth - 1) for _ in range(self.rng.randrange(3))]
        if kind == 4:
            return self.fields(lambda: self.value(depth - 1))
        scalars = [None, True, False, 0, -7, 2.5, 1.0, 1e-7, 1e21, 10**18]
        return self.rng.choice(scalars) if kind else self.text()

    def fields(self, draw):
        return {key: draw() for key in self.rng.sample(KEYS, self.rng.randrange(4))}

    def dumps(self, value):
        separators = self.rng.choice([(",", ":"), (", ", ": ")])
        return json.dumps(value, separators=separators, ensure_ascii=self.maybe(0.3))

    def schema(self, depth, references):
        def some():
            return [self.schema(depth - 1, references) for _ in range(self.rng.randint(1, 3))]

        leaves = [
            {"type": "string"},
            {"type": "string", "minLength": 1, "pattern": "^a+$"},
            {"type": "string", "enum": ["low", "high"]},
            {"type": ["string", "null"], "enum": ["on", None]},
            {"type": "integer", "minimum": 0, "maximum": 1e3},
            {"type": "integer", "enum": [1, 2]},
            {"type": "number"},
            {"type": "boolean"},
            {"type": "null"},
            {"type": ["integer", "array", "null"]},
            {"type": "array"},
            *({"$ref": target} for target in references),
        ]
        kind = self.rng.random() if depth else 1
        if kind < 0.15:
            schema = self.object(depth - 1, references)
        elif kind < 0.27:
            schema = {"type": "array", "items": some()[0], "maxItems": 5}
        elif kind < 0.33:
            schema = {"anyOf": some()}
        elif kind < 0.37:
            schema = {"oneOf": some()}
        elif kind < 0.38:
            return self.rng.choice([True, {}, {"const": 1}, {"type": "string", "enum": [1]}])
        else:
            schema = dict(self.rng.choice(leaves))
        notes = [
            ("description", 0.5, self.rng.choice([self.text(), "The same."])),
            ("title", 0.1, self.text()),
            ("default", 0.25, self.value(1)),
            ("examples", 0.08, [self.value(0), self.value(0)]),
            ("nullable", 0.1, True),
        ]
        return schema | {key: value for key, share, value in notes if self.maybe(share)}

    def object(self, depth, references):
        properties = self.fields(lambda: self.schema(depth, references))
        schema = {"type": "object", "properties": properties}
        if self.maybe(0.7):
            schema["required"] = [key for key in properties if self.maybe(0.5)]
        if self.maybe(0.3):
            schema["additionalProperties"] = self.rng.choice([False, True, {"type": "string"}])
        return schema

    def tool(self, name):
        function = {"name": name}
        if self.maybe(0.9):
            defines = self.maybe(0.2)
            function["parameters"] = self.object(2, ["#/$defs/Item", "#"] * defines)
            if defines:
                function["parameters"]["$defs"] = {"Item": self.schema(1, ["#/$defs/Item"])}
        if self.maybe(0.85):
            function["description"] = self.text()
        if self.maybe(0.2):
            function["strict"] = self.maybe(0.5)
        return {"type": "function", "function": function}

    def call(self):
        suffix = "".join(self.rng.choices(string.ascii_letters + string.digits, k=9))
        arguments = self.dumps(self.fields(self.value))
        if self.maybe(0.06):
            arguments = self.rng.choice(["", '{"path": "a', "[1]", '"{}"', "null"])
        function = {"name": self.rng.choice(NAMES), "arguments": arguments}
        prefix = self.rng.choice(["", "call_"])
        return {"id": prefix + suffix, "type": "function", "function": function}

    def assistant(self, **fields):
        if self.thinks and self.maybe(0.6):
            fields[self.rng.choice(["reasoning", "reasoning_content"])] = self.text()
        return {"role": "assistant", **fields}

    def step(self):
        calls = [self.call() for _ in range(self.rng.choice([1, 1, 2, 3]))]
        content = self.rng.choice([None, "", self.content() if self.mixes else None])
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": self.result()} for call in calls
        ]
        self.rng.shuffle(results)
        return [self.assistant(content=content, tool_calls=calls), *results]

    def result(self):
        return self.dumps(self.value()) if self.maybe(0.4) else self.content()

    def instructions(self):
        role = "developer" if self.developer and self.maybe(0.2) else "system"
        return {"role": role, "content": self.content()}

    def request(self):
        messages = [self.instructions() for _ in range(self.rng.choice([0, 0, 1, 1, 1, 2]))]
        has_tools = self.maybe(0.7)
        for turns_left in reversed(range(self.rng.randint(1, 4))):
            for _ in range(self.rng.choice([1, 1, 1, 1, 2])):
                messages.append({"role": "user", "content": self.content()})
            if self.maybe(0.08):
                messages.append(self.instructions())
            for _ in range(self.rng.randrange(3) if has_tools or self.maybe(0.2) else 0):
                messages += self.step()
            for _ in range(self.rng.choice([0, 1, 1, 1, 1, 1, 2]) if turns_left else 0):
                messages.append(self.assistant(content=self.content()))
        request = {"messages": messages}
        if has_tools:
            request["tools"] = [
                self.tool(it) for it in self.rng.sample(NAMES, self.rng.randint(1, 3))
            ]
        if self.efforts and self.maybe(0.4):
            request["reasoning_effort"] = self.rng.choice(self.efforts)
        if switches := {name: self.maybe(0.6) for name in self.switches if self.maybe(0.4)}:
            request["chat_template_kwargs"] = switches
        return request

    def requests(self, count):
        return [self.request() for _ in range(count)]
