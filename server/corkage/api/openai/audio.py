"""Transcriptions, translations and speech."""

import html
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Literal

from pydantic import Field

from corkage.api.openai.language_names import LANGUAGE_NAMES
from corkage.api.openai.replies import Context, Document, EventStream, FileReply, JsonReply, Reply, event
from corkage.api.openai.schemas import Fields, FormRequest, Request
from corkage.api.openai.text_schemas import as_list
from corkage.errors import InvalidField
from corkage.tasks.genai.whisper.messages import TimedText, Transcript, TranscriptionOptions
from corkage.tasks.speech.audio_files import AudioFormat
from corkage.tasks.speech.speech_to_text import Transcriber
from corkage.tasks.speech.text_to_speech import Speaker

_Granularities = list[Literal["segment", "word"]]
_Phrases = Annotated[list[Annotated[str, Field(max_length=200)]], Field(max_length=200), as_list(str, list[str])]
_PLAIN_TEXT = "text/plain; charset=utf-8"
_AUDIO_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg"}


class TranscriptionRequest(FormRequest):
    refused = dict.fromkeys(("known_speaker_names", "known_speaker_references"), "Whisper cannot tell who speaks")
    refused |= {"include": "verbose_json has the avg_logprob of each segment"}

    file: bytes
    """WAV, MP3, FLAC, Ogg, M4A or WebM."""
    language: str | None = None
    """The spoken language, such as en. Default: the one that the model hears."""
    languages: _Phrases = []
    """The languages among which the model is to choose."""
    prompt: str = ""
    """Text that came before the recording, whose end guides the spelling."""
    keywords: _Phrases = []
    """Words that guide the spelling throughout the recording."""
    chunking_strategy: Literal["auto"] = "auto"
    temperature: Annotated[float, Field(ge=0, le=2)] = 0
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: Annotated[_Granularities, as_list(str, _Granularities)] = []
    stream: bool = False


class Voice(Fields):
    id: str


class SpeechRequest(Request):
    refused = {"instructions": "choose a voice"}

    input: Annotated[str, Field(max_length=4096, pattern=r"\S")]
    voice: str | Voice | None = None
    language: Annotated[str, Field(max_length=35)] | None = None
    speed: float = 1
    response_format: AudioFormat = "mp3"
    stream_format: Literal["audio"] = "audio"


async def transcriptions(context: Context, request: TranscriptionRequest, *, translates: bool = False) -> Reply:
    model = await context.call.task(Transcriber)
    pieces = model.transcribe(request.file, _options(request, model, translates), context.call.memory)
    if request.stream:
        return EventStream(_events(pieces))
    async with aclosing(pieces):
        (whole,) = [each async for each in pieces if isinstance(each, Transcript)]
    if request.response_format in ("srt", "vtt"):
        is_vtt = request.response_format == "vtt"
        subtitles = _subtitles(whole.segments, is_vtt=is_vtt)
        return FileReply("text/vtt; charset=utf-8" if is_vtt else _PLAIN_TEXT, subtitles.encode())
    if request.response_format == "text":
        return FileReply(_PLAIN_TEXT, f"{whole.text}\n".encode())
    return JsonReply(lambda: _document(whole, request, translates), 64 * len(whole.text))


async def translations(context: Context, request: TranscriptionRequest) -> Reply:
    return await transcriptions(context, request, translates=True)


async def speech(context: Context, request: SpeechRequest) -> Reply:
    model, kind = await context.call.task(Speaker), request.response_format
    voice = request.voice.id if isinstance(request.voice, Voice) else request.voice
    content = await model.speak(request.input, voice, request.language, request.speed, kind)
    return FileReply(_AUDIO_TYPES.get(kind, f"audio/{kind}"), content)


def _options(request: TranscriptionRequest, model: Transcriber, translates: bool) -> TranscriptionOptions:
    kind, granularities = request.response_format, request.timestamp_granularities
    if request.stream and (granularities or kind not in ("json", "text")):
        raise InvalidField.of("stream", "a stream has only text, and no times")
    if (granularities and kind == "text") or ("word" in granularities and kind in ("srt", "vtt")):
        raise InvalidField.of("timestamp_granularities", f"{kind} has no place for these times; use verbose_json")
    if request.language and request.languages:
        raise InvalidField.of("languages", "Expected: either language or languages")
    field, tags = ("language", [request.language]) if request.language else ("languages", request.languages)
    languages = [model.known_language(tag, field) for tag in tags]
    return TranscriptionOptions(
        translates, languages, request.prompt, request.keywords, request.temperature, "word" in granularities
    )


async def _events(pieces: AsyncGenerator[str | Transcript, None]) -> AsyncGenerator[bytes, None]:
    has_begun = False
    async with aclosing(pieces):
        async for piece in pieces:
            if isinstance(piece, Transcript):
                yield event({"type": "transcript.text.done", "text": piece.text})
            elif text := piece if has_begun else piece.lstrip():
                has_begun = True
                yield event({"type": "transcript.text.delta", "delta": text})


def _document(transcript: Transcript, request: TranscriptionRequest, translates: bool) -> Document:
    is_verbose = request.response_format == "verbose_json"
    document: Document = {"text": transcript.text}
    if is_verbose:
        task, language = ("translate", "en") if translates else ("transcribe", transcript.language or "")
        document |= {"task": task, "language": LANGUAGE_NAMES.get(language, language), "duration": transcript.seconds}
    wanted = request.timestamp_granularities or ["segment"] * is_verbose
    if "segment" in wanted:
        document["segments"] = [{"id": index, **each._asdict()} for index, each in enumerate(transcript.segments)]
    if "word" in wanted:
        document["words"] = [each._asdict() for each in transcript.words]
    return document


def _subtitles(segments: list[TimedText], *, is_vtt: bool) -> str:
    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{'.' if is_vtt else ','}{thousandths:03}"

    cues = ["WEBVTT"] * is_vtt
    for number, (start, end, text, *_) in enumerate(segments, 1):
        # A blank line would end the cue, and WebVTT has tags.
        line = " ".join((html.escape(text, quote=False) if is_vtt else text).split())
        cues.append("\n".join([*[str(number)] * (not is_vtt), f"{clock(start)} --> {clock(end)}", line]))
    return "".join(f"{cue}\n\n" for cue in cues)
