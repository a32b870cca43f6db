"""Transcriptions, translations and speech."""

import html
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Literal

from pydantic import Field

from corkage.api.openai.replies import Context, Document, EventStream, FileReply, JsonReply, Reply, event
from corkage.api.openai.schemas import FormRequest, Request
from corkage.api.openai.text_schemas import as_list
from corkage.engines.genai.messages import TimedText
from corkage.errors import InvalidField
from corkage.servables.generation.audio_files import AudioFormat
from corkage.servables.generation.speech_to_text import Transcriber, Transcription, TranscriptionOptions
from corkage.servables.generation.text_to_speech import Speaker

_Granularities = list[Literal["segment", "word"]]
_PLAIN_TEXT = "text/plain; charset=utf-8"
_AUDIO_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg"}


class TranscriptionRequest(FormRequest):
    refused = dict.fromkeys(("include", "known_speaker_names"), "Whisper gives only the text and its times")

    file: bytes
    """WAV, MP3, FLAC, Ogg, M4A or WebM."""
    language: str | None = None
    """The spoken language, such as en. Default: the one that the model hears."""
    prompt: str | None = None
    """Text that came before the recording, which guides the spelling."""
    temperature: Annotated[float, Field(ge=0, le=2)] = 0
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: Annotated[_Granularities, as_list(str, _Granularities)] = []
    stream: bool = False


class SpeechRequest(Request):
    refused = {"instructions": "choose a voice"}

    input: Annotated[str, Field(max_length=4096, pattern=r"\S")]
    voice: str | None = None
    language: Annotated[str, Field(max_length=35)] | None = None
    speed: float = 1
    response_format: AudioFormat = "wav"
    stream_format: Literal["audio"] = "audio"


async def transcriptions(context: Context, request: TranscriptionRequest, *, translates: bool = False) -> Reply:
    model, times_words = await context.call.task(Transcriber), "word" in request.timestamp_granularities
    if request.stream and (request.timestamp_granularities or request.response_format not in ("json", "text")):
        raise InvalidField("Invalid stream - a stream has only text, and no times", "stream")
    options = TranscriptionOptions(translates, request.language, request.prompt, request.temperature, times_words)
    pieces = model.transcribe(request.file, options, context.call.memory)
    if request.stream:
        return EventStream(_events(pieces))
    async with aclosing(pieces):
        (whole,) = [each async for each in pieces if isinstance(each, Transcription)]
    if request.response_format in ("srt", "vtt"):
        is_vtt = request.response_format == "vtt"
        subtitles = _subtitles(whole.transcript.segments, is_vtt=is_vtt)
        return FileReply("text/vtt; charset=utf-8" if is_vtt else _PLAIN_TEXT, subtitles.encode())
    if request.response_format == "text":
        return FileReply(_PLAIN_TEXT, f"{whole.transcript.text}\n".encode())
    return JsonReply(lambda: _document(whole, request, translates), 32 * len(whole.transcript.text))


async def translations(context: Context, request: TranscriptionRequest) -> Reply:
    return await transcriptions(context, request, translates=True)


async def speech(context: Context, request: SpeechRequest) -> Reply:
    model, kind = await context.call.task(Speaker), request.response_format
    content = await model.speak(request.input, request.voice, request.language, request.speed, kind)
    return FileReply(_AUDIO_TYPES.get(kind, f"audio/{kind}"), content)


async def _events(pieces: AsyncGenerator[str | Transcription, None]) -> AsyncGenerator[bytes, None]:
    has_begun = False
    async with aclosing(pieces):
        async for piece in pieces:
            if isinstance(piece, Transcription):
                yield event({"type": "transcript.text.done", "text": piece.transcript.text})
            elif text := piece if has_begun else piece.lstrip():
                has_begun = True
                yield event({"type": "transcript.text.delta", "delta": text})


def _document(whole: Transcription, request: TranscriptionRequest, translates: bool) -> Document:
    transcript, is_verbose = whole.transcript, request.response_format == "verbose_json"
    document: Document = {"text": transcript.text}
    if is_verbose:
        task = "translate" if translates else "transcribe"
        document |= {"task": task, "language": transcript.language, "duration": round(whole.seconds, 3)}
    wanted = request.timestamp_granularities or ["segment"] * is_verbose
    if "segment" in wanted:
        document["segments"] = [{"id": index, **each._asdict()} for index, each in enumerate(transcript.segments)]
    if "word" in wanted:
        document["words"] = [
            {"word": text.strip(), "start": start, "end": end} for start, end, text in transcript.words
        ]
    return document


def _subtitles(segments: list[TimedText], *, is_vtt: bool) -> str:
    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{'.' if is_vtt else ','}{thousandths:03}"

    cues = ["WEBVTT"] * is_vtt
    for number, (start, end, text) in enumerate((each for each in segments if each.text.strip()), 1):
        # A blank line would end the cue, and WebVTT has tags.
        line = " ".join((html.escape(text, quote=False) if is_vtt else text).split())
        cues.append("\n".join([*[str(number)] * (not is_vtt), f"{clock(start)} --> {clock(end)}", line]))
    return "".join(f"{cue}\n\n" for cue in cues)
