"""The table of tasks. Classes are named as text, so that nothing is imported for a task that is not served."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from pkgutil import resolve_name
from typing import Any, NamedTuple, Self

from corkage.config import task_settings as settings
from corkage.errors import short_repr, suggestion


class Calculator(NamedTuple):
    """How OVMS declares the task in a graph.pbtxt."""

    name: str
    # This names a message of `servables.graphs.messages`.
    options: str
    side_packets: tuple[str, ...]
    # These options have another name as settings.
    renamed: Mapping[str, str] = {}
    streams: bool = False


@dataclass(frozen=True)
class TaskKind:
    name: str
    settings: type[settings.TaskSettings]
    # Both are below `corkage.tasks`. A task without an engine of its own runs on a tensor engine, as an encoder.
    servable: str
    engine: str | None
    # A model has this task if its architecture ends in one of these, and in no longer one of another task.
    architectures: tuple[str, ...]
    # This is optimum-cli's name for the task.
    export: str
    calculator: Calculator
    # A newcomer is shown this route, with a body for it unless it takes a file.
    route: str
    example: Mapping[str, object] | None


class Task(StrEnum):
    EMBEDDINGS = TaskKind(
        "embeddings",
        settings.EmbeddingSettings,
        "encoders.embeddings:Embedder",
        None,
        ("Model", "ForMaskedLM"),
        "feature-extraction",
        Calculator(
            "EmbeddingsCalculatorOV",
            "EmbeddingsCalculatorOVOptions",
            ("EMBEDDINGS_NODE_RESOURCES:embeddings_servable",),
            {"normalize_embeddings": "normalize"},
        ),
        "/v1/embeddings",
        {"input": "some text"},
    )
    RERANK = TaskKind(
        "rerank",
        settings.RerankSettings,
        "encoders.rerank:Reranker",
        None,
        ("ForSequenceClassification",),
        "text-classification",
        Calculator(
            "RerankCalculatorOV",
            "RerankCalculatorOVOptions",
            ("RERANK_NODE_RESOURCES:rerank_servable",),
            {"max_position_embeddings": "max_length"},
        ),
        "/v1/rerank",
        {"query": "Which wine is red?", "documents": ["Riesling is white.", "Merlot is red."]},
    )
    TEXT_GENERATION = TaskKind(
        "text_generation",
        settings.LanguageSettings,
        "language.model:LanguageModel",
        "genai.language:LanguageEngine",
        ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel"),
        "text-generation-with-past",
        Calculator(
            "HttpLLMCalculator",
            "LLMCalculatorOptions",
            ("LLM_NODE_RESOURCES:llm", "LLM_NODE_EXECUTION_CONTEXTS:llm_ctx"),
            {"device": "target_device"},
            streams=True,
        ),
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": "Name a red wine."}], "max_tokens": 50},
    )
    SPEECH_TO_TEXT = TaskKind(
        "speech2text",
        settings.TranscriptionSettings,
        "speech.speech_to_text:Transcriber",
        "genai.speech:WhisperEngine",
        ("WhisperForConditionalGeneration",),
        "automatic-speech-recognition-with-past",
        Calculator("S2tCalculator", "S2tCalculatorOptions", ("STT_NODE_RESOURCES:s2t_servable",), streams=True),
        "/v1/audio/transcriptions",
        None,
    )
    TEXT_TO_SPEECH = TaskKind(
        "text2speech",
        settings.SpeechSettings,
        "speech.text_to_speech:Speaker",
        "genai.speech:SpeechEngine",
        ("ForTextToSpeech",),
        "text-to-audio-with-past",
        Calculator("T2sCalculator", "T2sCalculatorOptions", ("TTS_NODE_RESOURCES:t2s_servable",)),
        "/v1/audio/speech",
        {"input": "The wine is red."},
    )
    IMAGE_GENERATION = TaskKind(
        "image_generation",
        settings.ImageSettings,
        "images:ImageGenerator",
        "genai.images:ImageEngine",
        (),
        "text-to-image",
        Calculator(
            "ImageGenCalculator",
            "ImageGenCalculatorOptions",
            ("IMAGE_GEN_NODE_RESOURCES:pipes",),
            {"device": "target_device"},
        ),
        "/v1/images/generations",
        {"prompt": "a glass of red wine"},
    )

    kind: TaskKind

    def __new__(cls, kind: TaskKind) -> Self:
        task = str.__new__(cls, kind.name)
        task._value_, task.kind = kind.name, kind
        return task

    @property
    def is_generative(self) -> bool:
        """A generative task runs on openvino-genai, in a process of its own."""
        return self.kind.engine is not None

    @property
    def servable_class(self) -> Any:
        return resolve_name(f"corkage.tasks.{self.kind.servable}")


def parse_task(name: object) -> Task:
    if task := next((each for each in Task if each == str(name).lower()), None):
        return task
    raise ValueError(
        f"expected one of {', '.join(Task)}, not {short_repr(name)}{suggestion(str(name), map(str, Task))}"
    )
