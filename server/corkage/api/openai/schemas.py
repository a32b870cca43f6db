"""What all bodies share, and those of embeddings and rerank. They check requests, and make the OpenAPI document."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, model_validator

from corkage.errors import InvalidField, short_repr

Count = Annotated[int, Field(ge=1, lt=2**31)]
_MOST_RANK_FIELDS = 32


def _is_list_of(kind: type, value: object) -> bool:
    return type(value) is list and set(map(type, value)) <= {kind}


def _texts(value: object) -> list[str] | str:
    if type(value) is str or _is_list_of(str, value):
        return value  # type: ignore[return-value]
    raise ValueError("a string or an array of strings")


def _texts_or_ids(value: Any) -> list[str] | list[list[int]]:
    if type(value) is str or (value and _is_list_of(int, value)):
        return [value]
    if value and (_is_list_of(str, value) or (type(value) is list and all(_is_list_of(int, each) for each in value))):
        return value  # type: ignore[no-any-return]
    raise ValueError("a string, or an array of one or more strings, token ids, or arrays of token ids")


_AS_SENT = str | list[str] | list[int] | list[list[int]]
TextsOrIds = Annotated[list[str] | list[list[int]], PlainValidator(_texts_or_ids, json_schema_input_type=_AS_SENT)]


class OpenAiSchema(BaseModel):
    """As in OVMS, unknown fields are passed over, since every client adds some of its own."""

    model_config = ConfigDict(strict=True, protected_namespaces=(), use_attribute_docstrings=True)


class Fields(OpenAiSchema):
    """An object in a request."""

    # Passing these over would change the answer, so each is refused with its advice unless it is empty.
    refused: ClassVar[Mapping[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        if field := next((key for key in cls.refused if given.get(key)), None):
            raise InvalidField.of(field, f"it is not supported; {cls.refused[field]}")
        return {key: value for key, value in given.items() if value is not None}


class Request(Fields):
    model: str


class FormRequest(Request):
    """It comes as a multipart form, where numbers too are text."""

    model_config = ConfigDict(strict=False)


class EmbeddingsRequest(Request):
    input: TextsOrIds
    """Token ids have to be the model's own, with its special tokens, as `tokenize` gives them."""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    """Keeps this many values of each vector, and normalises them again if the model normalises."""
    prompt_name: str | None = None
    """One of the model's prompts, to put before each text."""
    truncate: bool | None = None
    """Overrides the model's setting of this name."""


class RerankDocument(OpenAiSchema):
    text: str


def _documents(value: Any) -> list[str | dict[str, Any]]:
    if type(value) is list and set(map(type, value)) <= {str, dict}:
        return value
    raise ValueError('an array of strings, or of objects such as {"text": "..."}')


class RerankRequest(Request):
    query: str
    documents: Annotated[
        list[str | dict[str, Any]], PlainValidator(_documents, json_schema_input_type=list[str | dict[str, Any]])
    ]
    """Strings, or objects with the `rank_fields`."""
    top_n: Count | None = None
    return_documents: bool = False
    truncate: bool | None = None
    """Overrides the model's setting of this name."""
    max_tokens_per_doc: Count | None = None
    max_chunks_per_doc: Count | None = None
    rank_fields: Annotated[list[str], Field(max_length=_MOST_RANK_FIELDS)] = []
    """The fields of each object that are ranked, in this order and a line apart. Default: `text`."""

    def texts(self) -> list[str]:
        """What is ranked of each document."""
        fields = self._fields()
        return [
            each if isinstance(each, str) else "\n".join(_field_of(each, name, index) for name in fields)
            for index, each in enumerate(self.documents)
        ]

    def returned(self, index: int, text: str) -> dict[str, str]:
        """Cohere's clients need a `text` in every document."""
        given = self.documents[index]
        return {"text": text} | ({} if isinstance(given, str) else {name: given[name] for name in self._fields()})

    def _fields(self) -> list[str]:
        return list(dict.fromkeys(self.rank_fields)) or ["text"]


def _field_of(document: dict[str, Any], name: str, index: int) -> str:
    if type(value := document.get(name)) is not str:
        detail = f"Expected: a string as {short_repr(name)} in documents[{index}]; Actual: {short_repr(value)}"
        raise InvalidField.of("documents", f"{detail}. rank_fields names the fields to rank")
    return value


class TokenizeRequest(Request):
    text: Annotated[str | list[str], PlainValidator(_texts, json_schema_input_type=str | list[str])]
    max_length: Count | None = None
    pad_to_max_length: bool = False
    """Pads to `max_length`, or without it to the longest text."""
    padding_side: Literal["left", "right"] = "right"
    add_special_tokens: bool = True


class TokenUsage(OpenAiSchema):
    prompt_tokens: int
    total_tokens: int


class Embedding(OpenAiSchema):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str
    """In base64, the values are little-endian FP32."""


class EmbeddingsReply(OpenAiSchema):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: TokenUsage


class RankedDocument(OpenAiSchema):
    index: int
    relevance_score: float
    document: RerankDocument | None = None


class RerankReply(OpenAiSchema):
    id: str
    model: str
    results: list[RankedDocument]
    """The best comes first."""
    usage: TokenUsage


class TokenizeReply(OpenAiSchema):
    tokens: list[int] | list[list[int]]


class ErrorObject(OpenAiSchema):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(OpenAiSchema):
    error: ErrorObject
