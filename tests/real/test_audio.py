"""Transcripts from real vLLM, and speech from real synthesizers in ffmpeg's encodings.

No server for speech runs on a CPU, so a stand-in serves what espeak-ng and Piper have spoken.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import threading
import wave
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import openai
import pytest
from huggingface_hub import hf_hub_download, snapshot_download
from safetensors.numpy import load_file, save_file

import servers
from servers import backend

pytestmark = [
    pytest.mark.real,
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng"),
]

CACHE = Path(os.environ.get("PLUMBLINE_CACHE") or Path.home() / ".cache/plumbline-dev")
WHISPER = "openai/whisper-tiny"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCE = "The keeper climbed the tower every evening, and the ships passed quietly below."
# Over 30 s, so that Whisper hears it in two windows.
STORY = f"""{SENTENCE} He carried oil and bread up two hundred steps. In winter the storms broke
over the rocks, and nobody came to visit. His sister wrote from the city about her garden. On
Sundays he painted the railings white. A seal slept on the landing stage for most of April. When
the inspector arrived, the lamp was spotless, and the log book was complete. Later they drank tea
and talked about the price of coal. The boat left before dark."""

# Texts that take long to say for their length, each with espeak-ng's voice for it.
HARD_TEXTS = [
    ("en", "W"),
    ("en", STORY),
    ("en", "No. " * 30),
    ("en", "WHO, UNHCR, WWW, HTTPS, W3C, WWF, BMW, " * 3),
    ("en", "xkcdqwrtzpsdfg " * 8),
    ("en", "5 kg, 3 km/h, 12 lb, e.g. Dr. St. No. 7, $1,234.56 on 1999-12-31 at 23:59. " * 2),
    ("en", "https://a.example/x_1?q=%7E&r={b}|c^d~e@f#g*h " * 3),
    ("en", "777777777777 " * 4),
    ("en", "😅🤞🙈🤣😍" * 6),
    ("en", "∑∫√≤≠±€£" * 5),
    ("de", "777777777777 " * 4),
    ("fi", "888888888888 " * 4),
    ("ru", "Смотритель маяка поднимался по 214 ступеням, т. е. в СССР. " * 2),
    ("cmn", "灰衣男子坐在桌前，身体前倾，桌上堆满杂物。" * 3),
    ("ja", "それでね、昨日の話なんだけど、東京都庁に行った。" * 3),
    ("ko", "등대지기는 매일 저녁 탑에 올라갔다. " * 3),
    ("hi", "रखवाला हर शाम मीनार पर चढ़ता था। " * 3),
    ("ar", "كان الحارس يصعد البرج كل مساء ﷺ. " * 3),
    ("th", "ผู้ดูแลปีนหอคอยทุกเย็น " * 3),
    # A voice that doesn't know the script names each letter.
    ("en", "ሰላም ለዓለም " * 4),
    ("en", "灰衣男子坐在桌前，身体前倾。" * 3),
]
MARKUP = [
    '<speak>In. <break time="40s"/> Out. <break time="20000ms"/> Rest.</speak>',
    f'<speak><prosody rate="x-slow">{SENTENCE}</prosody></speak>',
    '<speak><say-as interpret-as="characters">wonderwillow windowsill</say-as></speak>',
]
ENCODINGS = {
    "wav": "-f wav",
    "wav, floats in stereo": "-f wav -c:a pcm_f32le -ac 2 -ar 48000",
    "mp3": "-f mp3 -ar 24000",
    "mp3, variable rate": "-f mp3 -ar 44100 -q:a 4 -write_id3v1 1 -metadata title=x",
    "mp3, 8 kHz": "-f mp3 -ar 8000",
    "flac": "-f flac",
    "flac, odd blocks": "-f flac -frame_size 200 -ar 11025",
    "opus": "-f ogg -c:a libopus -compression_level 0",
    "vorbis": "-f ogg -c:a libvorbis",
    "aac": "-f adts -aac_coder fast",
}


def run(*command, stdin=b"", **more):
    return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, check=True, **more).stdout


def packages(*pins):
    """A folder for PYTHONPATH with these packages, which CI is spared."""
    folder = CACHE / "+".join(pins)
    if not folder.exists():
        run("uv", "pip", "install", "-q", f"--python={sys.executable}", f"--target={folder}", *pins)
    return str(folder)


def espeak(text, voice="en", *flags):
    return run("espeak-ng", "--stdout", "-v", voice, *flags, "--", text)


def seconds_of_wav(file):
    """By its size, since a pipe's header doesn't have it."""
    with wave.open(io.BytesIO(file)) as audio:
        return (len(file) - 44) / audio.getframerate() / audio.getsampwidth()


def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def ffmpeg():
    folder = CACHE / "ffmpeg-9"
    if not (folder / "bin/ffmpeg").exists():
        run("micromamba", "create", "-yq", "-p", folder, "-c", "conda-forge", "ffmpeg=9")

    def convert(file, flags, target="-"):
        command = [folder / "bin/ffmpeg", "-v", "fatal", "-y", "-i", "-", *flags.split(), target]
        return run(*command, stdin=file)

    return convert


class Speaker(BaseHTTPRequestHandler):
    """Answers with the server's `audio`: as a file if `is_sized`, else as a stream."""

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        is_speech = self.path == "/v1/audio/speech"
        self.send_response(200 if is_speech else 404)
        if self.server.is_sized:
            self.send_header("content-length", len(self.server.audio))
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(self.server.audio)

    def do_GET(self):
        self.send_error(404)

    def log_message(self, *_):
        pass


@pytest.fixture
def speak(serve, stack):
    """What OpenAI's client gets through the proxy, if the backend answers `text` with `audio`."""
    server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Speaker))
    server.url, server.audio, server.is_sized = f"http://127.0.0.1:{server.server_port}", b"", True
    threading.Thread(target=server.serve_forever, daemon=True).start()
    stack.callback(server.shutdown)
    speech = client(serve(backend("speaker", server), model=None)).audio.speech

    def speak(text, audio, is_sized=False, **settings):
        server.audio, server.is_sized = audio, is_sized
        return speech.create(model="m", voice="alloy", input=text, **settings).content

    return speak


def bound(speak, text, **settings):
    """The seconds after which the proxy cuts ten hours of silence."""
    file = io.BytesIO()
    with wave.open(file, "wb") as audio:
        audio.setparams((1, 1, 500, 0, "NONE", ""))
        audio.writeframes(bytes(500 * 36_000))
    return seconds_of_wav(speak(text, file.getvalue(), **settings))


def test_every_encoding_is_cut_where_ffmpeg_finds_the_bound(speak, ffmpeg, tmp_path):
    def decoded_seconds(file):
        return len(ffmpeg(file, "-f u8 -ac 1 -ar 8000")) / 8000

    speech, limit = espeak(STORY), bound(speak, "Hi")
    assert seconds_of_wav(speech) > 2 * limit
    for name, flags in ENCODINGS.items():
        # Into a file ffmpeg writes the length, and into a pipe a placeholder.
        ffmpeg(speech, flags, tmp_path / "file")
        for is_sized in (True, False):
            audio = (tmp_path / "file").read_bytes() if is_sized else ffmpeg(speech, flags)
            assert speak(STORY, audio, is_sized) == audio, name
            seconds = decoded_seconds(speak("Hi", audio, is_sized))
            print(f"{name}: cut at {seconds:.2f} s, bound {limit:.2f} s")
            # An Ogg page holds a second, and the bound is known to half of one.
            assert -1.1 < seconds - limit < 0.6, name


def test_real_speech_takes_under_half_its_bound(speak, tmp_path):
    model = hf_hub_download("rhasspy/piper-voices", VOICE)
    hf_hub_download("rhasspy/piper-voices", f"{VOICE}.json")
    english = [" ".join(text.split()) for voice, text in HARD_TEXTS[:10] if voice == "en"]
    script = """if True:
        import json, sys, piper
        voice = piper.PiperVoice.load(sys.argv[1])
        for text in json.load(sys.stdin):
            print(sum(len(c.audio_float_array) / c.sample_rate for c in voice.synthesize(text)))
    """
    environment = os.environ | {"PYTHONPATH": packages("piper-tts==1.8.0")}
    lines = run(
        sys.executable, "-c", script, model, stdin=json.dumps(english).encode(), env=environment
    )

    cases = [("piper", t, float(line), 1) for t, line in zip(english, lines.split(), strict=True)]
    for voice, text in HARD_TEXTS:
        cases.append((voice, text, seconds_of_wav(espeak(text, voice)), 1))
        # Half of its usual 175 words a minute.
        cases.append((voice, text, seconds_of_wav(espeak(text, voice, "-s", "88")), 0.5))
    cases += [("ssml", text, seconds_of_wav(espeak(text, "en", "-m")), 1) for text in MARKUP]
    margins = []
    for voice, text, seconds, speed in cases:
        margins.append(bound(speak, text, speed=speed) / seconds)
        print(f"{margins[-1]:5.1f} times {seconds:5.1f} s: {voice} at {speed}, {text[:30]!r}")
    assert min(margins) >= 2


@pytest.fixture(scope="module")
def whispers(test_data, tmp_path_factory):
    """A healthy vLLM, and one whose decoder's first layer can't look back, which makes it loop."""
    spoilt = tmp_path_factory.mktemp("whisper")
    source = snapshot_download(WHISPER, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    shutil.copytree(source, spoilt, dirs_exist_ok=True)
    weights = load_file(spoilt / "model.safetensors")
    weights["model.decoder.layers.0.self_attn.out_proj.weight"] *= 0
    save_file(weights, spoilt / "model.safetensors", {"format": "pt"})

    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", packages("soundfile==0.14.0", "numpy==2.3.5"))

        def start(model, name):
            flags = ["--max-model-len=448", servers.FLOAT32]
            server = servers.real_server(test_data, "vllm", model, *flags, name=name)
            return stack.enter_context(server)

        with ThreadPoolExecutor() as pool:
            started = list(pool.map(start, [WHISPER, spoilt], ["old", "new"]))
        yield started


@pytest.fixture(scope="module")
def recording(ffmpeg, tmp_path_factory):
    def record(text):
        path = tmp_path_factory.mktemp("recording") / "speech.wav"
        ffmpeg(espeak(text, "en", "-s", "150"), "-ar 16000", path)
        return path

    return record


def streamed(server, **request):
    chunks = list(client(server).audio.transcriptions.create(stream=True, **request))
    assert len({chunk.id for chunk in chunks}) == 1
    return "".join(chunk.choices[0]["delta"]["content"] for chunk in chunks)


def test_healthy_transcripts_are_those_of_the_server(whispers, serve, recording):
    healthy, _ = whispers
    proxy = serve(backend("old", healthy), model=None)
    request = {"model": "old", "file": recording(SENTENCE), "language": "en"}
    for response_format in ("json", "text", "verbose_json"):
        ours, theirs = (
            client(server).audio.transcriptions.create(response_format=response_format, **request)
            for server in (proxy, healthy)
        )
        assert ours == theirs and "every evening" in str(ours)
    translation = client(proxy).audio.translations.create(model="old", file=request["file"])
    assert "every evening" in translation.text

    request["file"] = recording(STORY)
    text = streamed(proxy, **request)
    assert text == streamed(healthy, **request) and "left before" in text
    assert proxy.metrics().total("plumbline_first_attempts_total", outcome="ok") == 5


def test_a_transcript_that_really_loops_is_redone(whispers, serve, recording):
    healthy, spoilt = whispers
    fallback = backend("old", healthy, role="fallback", model="old")
    # So that a busy machine can't make held text go out.
    proxy = serve(backend("new", spoilt), fallback, model=None)
    request = {"file": recording(SENTENCE), "language": "en"}
    request["extra_body"] = {"max_completion_tokens": 120}
    heard = client(healthy).audio.transcriptions.create(model="old", **request).text

    assert client(proxy).audio.transcriptions.create(model="new", **request).text == heard
    text = streamed(proxy, model="new", **request)
    # The spoilt model opens with a run of "y" that ends, and then says "you" for good.
    assert text.endswith(heard.strip()) and text.count("you") <= 4
    assert proxy.metrics().total("plumbline_failovers_total", cause="loop", to="old") == 2


def test_bad_upgrade_of_whisper_is_refused_at_admission(whispers, plumbline):
    healthy, spoilt = whispers
    config = backend("new", spoilt)
    with servers.serve(plumbline, config + backend("old", healthy, role="fallback")) as proxy:
        assert proxy.states() == {"new": "ejected", "old": "healthy"}
        assert proxy.metrics().total("plumbline_exams_total", backend="old", grade="plausible")
