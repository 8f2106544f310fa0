"""Varied chat requests for the verdict benchmark, made from a seed."""

import random

from servers import MODEL, Json

TOPICS = {
    "en": "glaciers, the printing press, sourdough, tidal power, chess openings, vaccines, jazz, "
    "the Roman roads, honeybees, compound interest, black holes, coral reefs, bicycles, sleep, "
    "binary search, rainforests, the Silk Road, lighthouses, earthquakes, origami, telescopes",
    "es": "los volcanes, el café, la música andina, las abejas, el ajedrez, la lluvia, los trenes",
    "fr": "le fromage, les marées, la peinture, les montagnes, le cinéma, les étoiles, le vélo",
    "de": "Windkraft, Brot, Eisenbahnen, Wälder, Musik, Gletscher, Uhren",
    "ru": "космос, чай, шахматы, зима, реки, театр, пчёлы",
    "zh": "茶, 书法, 熊猫, 火车, 春节, 地震, 月亮",
    "ja": "富士山, 寿司, 桜, 電車, 猫, 海, 俳句",
}
FORMS = {
    "en": [
        "Tell me something surprising about {}.",
        "Explain {} to a child of eight.",
        "Write the opening of a short story that involves {}.",
        "List five facts about {}, with numbers where you can.",
        "I have an exam on {} tomorrow and have barely started. What should I learn first?",
        "Write a Python function whose name and docstring have to do with {}.",
        "Draft an email inviting my colleagues to a talk on {}. Add an emoji or two.",
        "Give a JSON object that describes {}.",
    ],
    "es": ["Explícame algo sobre {}.", "Escribe un poema sobre {}."],
    "fr": ["Parle-moi de ce sujet : {}.", "Écris une courte histoire sur {}."],
    "de": ["Erkläre mir das Thema {}.", "Schreibe drei Sätze über {}."],
    "ru": ["Расскажи на тему: {}.", "Напиши короткий рассказ. Тема: {}."],
    "zh": ["请介绍一下{}。", "写一首关于{}的诗。"],
    "ja": ["{}について教えてください。", "{}の短い物語を書いてください。"],
}
SETTINGS: list[Json] = [
    {"temperature": 0},
    {"temperature": 0.7},
    {},
    {"temperature": 0.2},
    {"temperature": 1.0, "top_p": 0.9},
    {"temperature": 0.6, "top_p": 0.95, "top_k": 20},
    {"temperature": 1.2, "min_p": 0.1},
    {"temperature": 0.8, "presence_penalty": 1.0, "frequency_penalty": 0.3},
    {"temperature": 0, "repetition_penalty": 1.1, "repeat_penalty": 1.1},
    {"temperature": 0.9, "seed": 7, "stop": ["\n\n"]},
]


def requests(count: int, seed: str, max_tokens: int, settings: Json | None = None) -> list[Json]:
    """Half are in English. Without `settings`, each draws its own."""
    draw = random.Random(seed)
    made = []
    for _ in range(count):
        language = "en" if draw.random() < 0.5 else draw.choice(list(FORMS)[1:])
        text = draw.choice(FORMS[language]).format(draw.choice(TOPICS[language].split(", ")))
        request = {"model": MODEL, "messages": [{"role": "user", "content": text}]}
        sampling = draw.choice(SETTINGS) if settings is None else settings
        made.append({**request, **sampling, "max_tokens": max_tokens})
    return made


def agent_requests(count: int, seed: str, model: str) -> list[Json]:
    """A third call a tool, a sixth ask for JSON under a schema, and the rest are plain."""
    draw = random.Random(seed)
    text = {"type": "string"}
    note = {"type": "object", "properties": {"title": text, "text": text}, "required": ["title"]}
    tool = {"name": "save_note", "description": "Saves a note.", "parameters": note}
    made = []
    for number, request in enumerate(requests(count, seed, 32)):
        topic = draw.choice(TOPICS["en"].split(", "))
        if number % 6 < 3:
            request["messages"][0]["content"] = f"Save a note of one sentence on {topic}."
            request |= {"max_tokens": 80, "stop": None}
        if number % 6 < 2:
            request["tools"] = [{"type": "function", "function": tool}]
        elif number % 6 == 2:
            schema = {"name": "note", "schema": note}
            request["response_format"] = {"type": "json_schema", "json_schema": schema}
        request["messages"].insert(0, {"role": "system", "content": "Be brief."})
        made.append({**request, "model": model})
    return made
