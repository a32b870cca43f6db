"""The bodies of the requests that generate text."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, PlainValidator, model_validator

from corkage.api.openai.schemas import Count, Fields, Request, TextsOrIds
from corkage.errors import InvalidField, TooLarge

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Fraction = Annotated[float, Field(ge=0, le=1)]
_TokenLimit = Annotated[int, Field(ge=1, lt=2**63)]
# A name is written into the grammar of a call as it is.
_ToolName = Annotated[str, Field(pattern=r'^[^\s"\\<\x00-\x1f]{1,256}$')]
_Stops = Annotated[list[Annotated[str, Field(max_length=1024)]], Field(max_length=256)]
MOST_TOOLS, MOST_PIECES = 1024, 2**15
_DEEPEST = 64

_USE_FORMAT = "use response_format"
_NO_DRAFTS = "speculative decoding is not supported, and the answer is the same without it"
_REFUSED = {
    "logit_bias": "a response_format of the type regex can limit what the model writes",
    "top_logprobs": "the engine gives only the chosen token's probability",
    "stop_token_ids": "use stop",
    "min_tokens": "use ignore_eos with max_tokens",
    **dict.fromkeys(("functions", "function_call"), "use tools and tool_choice"),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), _USE_FORMAT),
    **dict.fromkeys(("structured_outputs", "grammar"), _USE_FORMAT),
    **dict.fromkeys(("num_assistant_tokens", "assistant_confidence_threshold", "max_ngram_size"), _NO_DRAFTS),
    **dict.fromkeys(("audio", "chunk_frames"), "a chat answers only in text; use /v1/audio/speech"),
    "web_search_options": "give the model a tool that searches",
    "suffix": "write the model's own tokens for filling in into the prompt",
    "prompt_logprobs": "use echo and logprobs on /v1/completions",
    "continue_final_message": "send the whole prompt to /v1/completions",
    "chat_template": "the model's own template is used; send a whole prompt to /v1/completions",
    "truncate_prompt_tokens": "shorten the prompt",
}


def _within_depth(given: dict[str, Any]) -> dict[str, Any]:
    """The libraries that copy, write or compile such an object all recurse."""
    level: list[Any] = [given]
    for _ in range(_DEEPEST):
        inner = (each.values() if type(each) is dict else each for each in level)
        if not (level := [value for values in inner for value in values if type(value) in (dict, list)]):
            return given
    raise ValueError(f"at most {_DEEPEST} levels of nesting")


AnyObject = Annotated[dict[str, Any], AfterValidator(_within_depth)]


def as_list(of_string: Any, input_type: Any) -> BeforeValidator:
    """Lets a string stand for the list of what `of_string` makes of it."""
    return BeforeValidator(lambda x: [of_string(x)] if type(x) is str else x, json_schema_input_type=str | input_type)


def _few_pieces(given: Any) -> Any:
    """Each message, part and call becomes an object in a step that cannot be interrupted, so they are counted first."""
    count = len(given) if type(given) is list else 0
    for each in given if 0 < count <= MOST_PIECES else ():
        values = each.values() if type(each) is dict else ()
        count += sum([len(value) for value in values if type(value) is list])
    if count > MOST_PIECES:
        detail = f"Expected: at most {MOST_PIECES} messages, parts and calls together; Actual: at least {count}"
        raise TooLarge(f"The chat is too large - {detail}")
    return given


class StreamOptions(Fields):
    include_usage: bool = False


class NamedSchema(Fields):
    json_schema: AnyObject = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema", "regex"]
    json_schema: NamedSchema | None = None
    pattern: str | None = None
    """For the type regex, what the whole answer has to match."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if (needed := {"json_schema": "json_schema", "regex": "pattern"}.get(self.type)) and not getattr(self, needed):
            raise ValueError(f"a {needed} beside the type {self.type}")
        return self


class TextRequest(Request):
    """What the three routes share. A sampling value that is not given comes from the model's files."""

    refused = _REFUSED

    stream: bool = False
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Fraction | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**32)] | None = None
    """-1 or 0 for every token. Default: 40."""
    min_p: Annotated[float, Field(ge=0, lt=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    seed: int | None = None
    """Default: a random one."""
    stop: Annotated[_Stops, as_list(str, _Stops)] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True


class ChoicesRequest(TextRequest):
    stream_options: StreamOptions = StreamOptions()
    n: Count = 1
    best_of: Count = 1
    """Of this many sampled answers the likeliest `n` are kept. At a temperature of 0, they are searched as beams."""
    length_penalty: Annotated[float, Field(ge=-10, le=10)] | None = None
    """For beam search."""
    response_format: ResponseFormat | None = None

    @model_validator(mode="after")
    def _the_best_is_known_at_the_end(self) -> Self:
        if self.stream and self.best_of > self.n:
            raise InvalidField.of("best_of", "the best answers cannot be streamed, as they are known last")
        return self


class CompletionRequest(ChoicesRequest):
    prompt: TextsOrIds
    max_tokens: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    """It may be 0 with `echo`. Default: whatever the context has room for."""
    logprobs: Annotated[int, Field(ge=0, le=5)] | None = None
    echo: bool = False

    @model_validator(mode="after")
    def _asks_for_something(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise InvalidField.of("max_tokens", "Expected: at least 1, or 0 with echo; Actual: 0")
        return self


class ImageUrl(Fields):
    url: str


class ContentPart(Fields):
    type: Literal["text", "image_url", "refusal"]
    text: str | None = None
    refusal: str | None = None
    image_url: Annotated[ImageUrl, BeforeValidator(lambda x: {"url": x} if type(x) is str else x)] | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"a part with the key {self.type}")
        return self


class CalledFunction(Fields):
    name: str
    arguments: str | AnyObject = ""


class PastToolCall(Fields):
    id: str = ""
    function: CalledFunction


class ChatMessage(Fields):
    refused = {"function_call": "use tool_calls", "audio": "send what was said as the content"}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[ContentPart], as_list(lambda text: {"type": "text", "text": text}, list[ContentPart])] = (
        Field(default_factory=list)
    )
    """Only an assistant's message may lack it."""
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = Field(
        default=None, validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking")
    )
    """It may also be called `reasoning` or `thinking`."""
    tool_calls: list[PastToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        if self.role == "assistant":
            return self
        # A tool may have found nothing.
        if not self.content and not (self.role == "tool" and "content" in self.model_fields_set):
            raise ValueError(f"a content beside the role {self.role}")
        if self.tool_calls or self.reasoning_content:
            raise ValueError("the role assistant for a message with tool calls or reasoning")
        return self


class Function(Fields):
    name: _ToolName
    description: str | None = None
    parameters: AnyObject | None = None
    strict: bool | None = None


class FunctionTool(Fields):
    type: Literal["function"] = "function"
    function: Function


class NamedFunction(Fields):
    name: str


class NamedToolChoice(Fields):
    type: Literal["function"] = "function"
    function: NamedFunction


class AllowedTools(Fields):
    """The prompt describes every tool, and the reply may call only these."""

    mode: Literal["auto", "required"]
    tools: list[NamedFunction]


def _tool_choice(value: Any) -> "str | NamedFunction | AllowedTools":
    """The Responses API has a choice's fields at the top, and chat within an object that is named for its type."""
    if value in ("none", "auto", "required"):
        return str(value)
    if type(value) is not dict or value.get("type") != "allowed_tools":
        return _named_function(value)
    allowed = value.get("allowed_tools", value)
    mode, tools = (allowed.get("mode"), allowed.get("tools")) if type(allowed) is dict else (None, None)
    if mode in ("auto", "required") and type(tools) is list and len(tools) <= MOST_TOOLS:
        return AllowedTools(mode=mode, tools=list(map(_named_function, tools)))
    raise ValueError(f"allowed_tools with the mode auto or required, and a list of at most {MOST_TOOLS} tools")


def _named_function(value: Any) -> NamedFunction:
    if type(value) is dict and value.get("type", "function") == "function":
        named = value.get("function", value)
        if type(named) is dict and type(named.get("name")) is str:
            return NamedFunction(name=named["name"])
    raise ValueError("none, auto, required, or an object that names a function or lists allowed_tools")


ToolChoice = Annotated[
    str | NamedFunction | AllowedTools,
    PlainValidator(
        _tool_choice,
        json_schema_input_type=Literal["none", "auto", "required"] | NamedToolChoice | NamedFunction | AllowedTools,
    ),
]


class ChatRequest(ChoicesRequest):
    messages: Annotated[list[ChatMessage], Field(min_length=1), BeforeValidator(_few_pieces)]
    max_tokens: _TokenLimit | None = None
    """Default: whatever the context has room for."""
    max_completion_tokens: _TokenLimit | None = None
    """The newer name of `max_tokens`."""
    logprobs: bool = False
    tools: Annotated[list[FunctionTool], Field(max_length=MOST_TOOLS)] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: AnyObject = {}
    """Further variables for the chat template, such as `enable_thinking`."""
    reasoning_effort: str | None = None
    """This goes to the chat template. `none` also sets `enable_thinking` to false."""
    modalities: list[Literal["text"]] = []


class InputPart(Fields):
    type: Literal["input_text", "output_text", "summary_text", "reasoning_text", "refusal", "input_image"]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None

    @property
    def value(self) -> str:
        return getattr(self, _KEYS_OF_PARTS.get(self.type, "text"))  # type: ignore[no-any-return]

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.value is None:
            raise ValueError(f"a part with the key {_KEYS_OF_PARTS.get(self.type, 'text')}")
        return self


_KEYS_OF_PARTS = {"input_image": "image_url", "refusal": "refusal"}
_KEYS_OF_ITEMS = {"message": "content", "function_call": "name", "function_call_output": "output"}
_InputParts = Annotated[list[InputPart], as_list(lambda text: {"type": "input_text", "text": text}, list[InputPart])]


class InputItem(Fields):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: _InputParts = []
    summary: list[InputPart] = []
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: _InputParts = []

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        needed = _KEYS_OF_ITEMS.get(self.type)
        is_empty = self.type == "message" and self.role != "assistant" and not self.content
        if needed and (needed not in self.model_fields_set or is_empty):
            raise ValueError(f"a {self.type} with its {needed}")
        return self


class FlatFunctionTool(Function):
    type: Literal["function"]


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: AnyObject | None = Field(default=None, alias="schema")
    name: str = "answer"
    """The response repeats this and the next two. None of them changes the answer."""
    description: str | None = None
    strict: bool | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("a schema beside the type json_schema")
        return self


class ResponseText(Fields):
    format: TextFormat = TextFormat(type="text")


class ReasoningOptions(Fields):
    effort: str | None = None


class ResponsesRequest(TextRequest):
    refused = _REFUSED | {
        **dict.fromkeys(
            ("previous_response_id", "conversation", "prompt"), "the server stores nothing, so send the whole input"
        ),
        "background": "the server stores nothing; use stream",
        "max_tool_calls": "set parallel_tool_calls to false",
    }

    input: Annotated[
        list[InputItem],
        Field(min_length=1),
        BeforeValidator(_few_pieces),
        as_list(lambda text: {"content": text}, list[InputItem]),
    ]
    instructions: str | None = None
    max_output_tokens: _TokenLimit | None = None
    tools: Annotated[list[FlatFunctionTool], Field(max_length=MOST_TOOLS)] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: ResponseText = ResponseText()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: AnyObject = {}
    include: list[Literal["reasoning.encrypted_content"]] = []
    """Reasoning comes as plain text, so this changes nothing."""
    truncation: Literal["auto", "disabled"] = "disabled"
    """With `auto`, the oldest turns are dropped from an input that would leave no room for the answer."""
    metadata: dict[str, str] = {}
