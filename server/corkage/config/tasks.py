"""The table of tasks. Classes are named as text, so that nothing is imported for a task that is not served."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pkgutil import resolve_name
from typing import Any, NamedTuple, Self

from corkage.config import task_settings as settings
from corkage.errors import short_repr, suggestion


class Calculator(NamedTuple):
    """How a graph.pbtxt declares the task, which is as in OVMS if that has the task too."""

    name: str
    # This names a message of `servables.graphs.messages`.
    options: str
    side_packets: tuple[str, ...]
    # These options have another name as settings.
    renamed: Mapping[str, str] = {}
    streams: bool = False


class EncoderTraits(NamedTuple):
    # sentence-transformers calls such a model this.
    model_type: str = ""
    # These say what its Transformer module is for, which of the model's outputs it takes, and what it calls that.
    wiring: tuple[str, str, str] = ("", "", "")
    # This is OVMS's limit for a model that states none. No text is ever cut to it.
    default_length: int = 512
    # An accuracy may be stated in one of these.
    measures: tuple[str, ...] = ("difference",)
    takes_images: bool = False


@dataclass(frozen=True)
class TaskKind:
    name: str
    settings: type[settings.TaskSettings]
    # This and `engine` are below `corkage.tasks`.
    servable: str
    # A model has this task if its architecture ends in one of these, and in no longer one of another task.
    architectures: tuple[str, ...]
    # This is the name that optimum-cli and transformers have for the task.
    export: str
    calculator: Calculator
    # A newcomer is shown this route, with a body for it unless it takes a file. With none, it is the model's `infer`.
    route: str = ""
    example: Mapping[str, object] | None = None
    # A generative task has an engine of its own, and any other runs on a tensor engine as an encoder.
    engine: str | None = None
    encoder: EncoderTraits = field(default_factory=EncoderTraits)


class Task(StrEnum):
    EMBEDDINGS = TaskKind(
        "embeddings",
        settings.EmbeddingSettings,
        servable="encoders.embeddings:Embedder",
        encoder=EncoderTraits(
            "SentenceTransformer",
            ("feature-extraction", "last_hidden_state", "token_embeddings"),
            1024,
            ("cosine", "difference"),
        ),
        architectures=("Model", "ForMaskedLM"),
        export="feature-extraction",
        calculator=Calculator(
            "EmbeddingsCalculatorOV",
            "EmbeddingsCalculatorOVOptions",
            ("EMBEDDINGS_NODE_RESOURCES:embeddings_servable",),
            {"normalize_embeddings": "normalize"},
        ),
        route="/v1/embeddings",
        example={"input": "some text"},
    )
    RERANK = TaskKind(
        "rerank",
        settings.RerankSettings,
        servable="encoders.rerank:Reranker",
        encoder=EncoderTraits("CrossEncoder", ("sequence-classification", "logits", "scores")),
        architectures=("ForSequenceClassification",),
        export="text-classification",
        calculator=Calculator(
            "RerankCalculatorOV",
            "RerankCalculatorOVOptions",
            ("RERANK_NODE_RESOURCES:rerank_servable",),
            {"max_position_embeddings": "max_length"},
        ),
        route="/v1/rerank",
        example={"query": "Which wine is red?", "documents": ["Riesling is white.", "Merlot is red."]},
    )
    TEXT_CLASSIFICATION = TaskKind(
        "text_classification",
        settings.TextClassificationSettings,
        servable="labelling.text_classes:TextClassifier",
        encoder=EncoderTraits(measures=("top_class", "difference")),
        architectures=("ForSequenceClassification",),
        export="text-classification",
        calculator=Calculator("TextClassificationCalculator", "LabellingOptions", ()),
        example={"inputs": "A lovely, lively wine."},
    )
    TOKEN_CLASSIFICATION = TaskKind(
        "token_classification",
        settings.TokenClassificationSettings,
        servable="labelling.entities:TokenClassifier",
        encoder=EncoderTraits(measures=()),
        architectures=("ForTokenClassification",),
        export="token-classification",
        calculator=Calculator("TokenClassificationCalculator", "LabellingOptions", ()),
        example={"inputs": "Marie Curie moved from Warsaw to Paris."},
    )
    IMAGE_CLASSIFICATION = TaskKind(
        "image_classification",
        settings.ImageClassificationSettings,
        servable="labelling.image_classes:ImageClassifier",
        encoder=EncoderTraits(measures=("top_class", "difference"), takes_images=True),
        architectures=("ForImageClassification", "ForImageClassificationWithTeacher"),
        export="image-classification",
        calculator=Calculator("ImageClassificationCalculator", "LabellingOptions", ()),
    )
    OBJECT_DETECTION = TaskKind(
        "object_detection",
        settings.DetectionSettings,
        servable="labelling.objects:ObjectDetector",
        encoder=EncoderTraits(measures=(), takes_images=True),
        architectures=("ForObjectDetection",),
        export="object-detection",
        calculator=Calculator("ObjectDetectionCalculator", "LabellingOptions", ()),
    )
    TEXT_GENERATION = TaskKind(
        "text_generation",
        settings.LanguageSettings,
        servable="language.model:LanguageModel",
        engine="genai.language:LanguageEngine",
        architectures=("ForCausalLM", "ForConditionalGeneration", "LMHeadModel"),
        export="text-generation-with-past",
        calculator=Calculator(
            "HttpLLMCalculator",
            "LLMCalculatorOptions",
            ("LLM_NODE_RESOURCES:llm", "LLM_NODE_EXECUTION_CONTEXTS:llm_ctx"),
            {"device": "target_device"},
            streams=True,
        ),
        route="/v1/chat/completions",
        example={"messages": [{"role": "user", "content": "Name a red wine."}], "max_tokens": 50},
    )
    SPEECH_TO_TEXT = TaskKind(
        "speech2text",
        settings.TranscriptionSettings,
        servable="speech.speech_to_text:Transcriber",
        engine="genai.speech:WhisperEngine",
        architectures=("WhisperForConditionalGeneration",),
        export="automatic-speech-recognition-with-past",
        calculator=Calculator(
            "S2tCalculator", "S2tCalculatorOptions", ("STT_NODE_RESOURCES:s2t_servable",), streams=True
        ),
        route="/v1/audio/transcriptions",
    )
    TEXT_TO_SPEECH = TaskKind(
        "text2speech",
        settings.SpeechSettings,
        servable="speech.text_to_speech:Speaker",
        engine="genai.speech:SpeechEngine",
        architectures=("ForTextToSpeech",),
        export="text-to-audio-with-past",
        calculator=Calculator("T2sCalculator", "T2sCalculatorOptions", ("TTS_NODE_RESOURCES:t2s_servable",)),
        route="/v1/audio/speech",
        example={"input": "The wine is red."},
    )
    IMAGE_GENERATION = TaskKind(
        "image_generation",
        settings.ImageSettings,
        servable="images:ImageGenerator",
        engine="genai.images:ImageEngine",
        architectures=(),
        export="text-to-image",
        calculator=Calculator(
            "ImageGenCalculator",
            "ImageGenCalculatorOptions",
            ("IMAGE_GEN_NODE_RESOURCES:pipes",),
            {"device": "target_device"},
        ),
        route="/v1/images/generations",
        example={"prompt": "a glass of red wine"},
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
    def gives_labels(self) -> bool:
        """Such a task answers as transformers' pipeline does, on the plain route."""
        return not self.kind.route

    @property
    def takes_images(self) -> bool:
        return self.kind.encoder.takes_images

    @property
    def servable_class(self) -> Any:
        return resolve_name(f"corkage.tasks.{self.kind.servable}")


def parse_task(name: object) -> Task:
    if task := next((each for each in Task if each == str(name).lower()), None):
        return task
    raise ValueError(
        f"expected one of {', '.join(Task)}, not {short_repr(name)}{suggestion(str(name), map(str, Task))}"
    )
