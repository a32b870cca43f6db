"""Whatever is posted to `.../infer`. A body that is KServe's goes on to that codec, whichever type it claims."""

import re
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from python_multipart.multipart import parse_options_header

import corkage_client
from corkage.api.json_replies import GAP, filled_with_ids
from corkage.api.kserve.json_codec import HEADER_LENGTH, JsonCodec
from corkage.api.nested_json import array_of_output, as_documents, nested_bytes, outline
from corkage.api.plain import answers, inputs, pipelines
from corkage.api.plain.options import ranking_in
from corkage.api.plain.records import SentRecords, is_records
from corkage.api.transport.http.exchange import MODEL_VERSION
from corkage.api.transport.http.multipart import MULTIPART, form_parts
from corkage.api.transport.messages import Body, Pieces
from corkage.core.inference import log_failure
from corkage.errors import InferenceFailed, InvalidRequest, short_repr
from corkage.servables.inputs import in_port_order
from corkage.servables.interface import InferRequest, InferResponse
from corkage.tensors.decoding import DecodeBudget
from corkage.tensors.json_values import joined_from_json
from corkage.tensors.ports import Ports
from corkage.tensors.tensor import Tensor
from corkage_client.tables.classes import Ranking, class_names_in
from corkage_client.wire.contents import JSON
from corkage_client.wire.parameters import CLASS_NAMES

# curl calls whatever it posts a form, unless it is told otherwise.
_MEANS_JSON = re.compile(rb"\s*(application/(\S*\+)?json|application/x-www-form-urlencoded)?\s*(;|$)", re.IGNORECASE)
# Windows tools write a byte-order mark before UTF-8.
_OBJECT_START = re.compile(rb"(\xef\xbb\xbf)?\s*\{")
_INPUTS_KEY = re.compile(rb'"inputs"\s*:')
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*([{\["\-0-9]|$)')
_IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|II\*\0|MM\0\*|BM", re.DOTALL)
_HEADER_LENGTH = HEADER_LENGTH.lower().encode()
# A record repeats the name of each column, and is made of Python objects.
_RECORD_BYTES_PER_BYTE = 8


class _File(NamedTuple):
    """A body that is not JSON. It stands where the parsed document and its binary tail would."""

    to_inputs: Callable[[Ports, DecodeBudget], list[Tensor]]


class InferCodec(JsonCodec):
    """A plain request gets a plain answer, and so does any request that asks for the best classes."""

    _is_plain = False
    _ranking: Ranking | None = None
    _records: SentRecords | None = None
    _pipeline: pipelines.PipelineRequest | None = None
    # In a group, the outputs that are being encoded begin with those of the member at this place.
    _first_member = 0

    def read(self) -> Awaitable[Body]:
        return super().read() if self._means_json() else self.exchange.read(self.exchange.admission.tensor_limit)

    def _means_json(self) -> bool:
        headers = self.exchange.headers
        content_type = headers.get(b"content-type", b"application/json")
        return content_type == b"application/json" or _HEADER_LENGTH in headers or bool(_MEANS_JSON.match(content_type))

    def parse(self, body: Body, budget: DecodeBudget) -> Any:
        if not self._means_json():
            if not (_OBJECT_START.match(body) and _INPUTS_KEY.search(body)):
                return self._as_file(body, budget)
            self.exchange.admission.json_limit.check(len(body))
        # The hub's client names no type for an image that it is given as bytes.
        elif b"content-type" not in self.exchange.headers and _IMAGE_START.match(body):
            return self._as_file(body, budget)
        try:
            return JsonCodec.parse(self, body, budget)
        except InvalidRequest as error:
            if _JSON_START.match(body) or _HEADER_LENGTH in self.exchange.headers:
                raise
            advice = "To send a file or text, give its type, as in -H 'Content-Type: image/jpeg' or text/plain"
            raise InvalidRequest(f"{error}. {advice}") from None

    def signature(self, parsed: Any) -> Hashable:
        if type(parsed) is _File:
            return None
        document, tail = parsed
        if tail is not None or (type(document) is dict and _is_listing(document.get("inputs"))):
            signature = JsonCodec.signature(self, parsed)
            return signature and (self.exchange.destination.query, signature)
        if type(document) is dict and "inputs" in document:
            # Only the model's ports tell whether this is KServe's, of which an outline says too little.
            return None
        if is_records(document):
            # They are joined by their keys, so whatever else differs among them shows in that step.
            return self.exchange.destination.query, "records", len(document), *document[0]
        return self.exchange.destination.query, type(document) is dict, outline(document)

    def _as_file(self, body: Body, budget: DecodeBudget) -> _File:
        content_type = self.exchange.headers.get(b"content-type", b"")
        if (media_type := content_type.partition(b";")[0].strip().lower()) == MULTIPART:
            parts = form_parts(content_type, body, budget)
            return _File(lambda *rest: inputs.from_form(parts, *rest))
        budget.reserve(len(body))
        charset = (parse_options_header(content_type)[1].get(b"charset") or b"UTF-8").decode("latin-1")
        return _File(lambda *rest: inputs.from_file(media_type.decode("latin-1"), charset, bytes(body), *rest))

    def decode(self, parsed: Any, ports: Ports, budget: DecodeBudget) -> InferRequest:
        if ports.holds and (pipeline := self._as_pipeline(parsed, ports, budget)):
            self._pipeline = None if self.is_streaming else pipeline
            return InferRequest(self.model_name, pipeline.inputs, (), pipeline.parameters)
        is_kserve = not isinstance(parsed, _File) and self._is_kserve(parsed[0], ports)
        if is_kserve and not self.exchange.destination.query:
            return super().decode(parsed, ports, budget)
        with _as_own_errors():
            self._ranking = ranking_in(self.exchange.destination.query)
            if is_kserve:
                request = super().decode(parsed, ports, budget)
            else:
                request = InferRequest(self.model_name, self._plain_inputs(parsed, ports, budget))
        if self._ranking and (self.is_streaming or request.shared):
            raise InvalidRequest("Invalid option - top_k works with neither a stream nor shared memory")
        self._is_plain = bool(self._ranking) or not (is_kserve or self.is_streaming)
        if self._is_plain and (self._ranking or self._records):
            request.parameters = {**request.parameters, CLASS_NAMES: True}
        return request

    def _as_pipeline(self, parsed: Any, ports: Ports, budget: DecodeBudget) -> pipelines.PipelineRequest | None:
        """A task that gives labels takes a file, a form and the hub's own JSON in this way."""
        if not (port := pipelines.pipeline_port(ports)):
            return None
        query = self.exchange.destination.query
        if isinstance(parsed, _File):
            tensors = parsed.to_inputs(ports, budget)
            return pipelines.from_files(in_port_order(tensors, ports), query)
        document, tail = parsed
        is_theirs = tail is None and type(document) is dict and "inputs" in document
        is_theirs = is_theirs and not (_is_listing(document["inputs"]) and "name" in document["inputs"][0])
        return pipelines.from_document(document, query, port, budget) if is_theirs else None

    def _is_kserve(self, document: Any, ports: Ports) -> bool:
        """An object that names none of the inputs is taken for KServe's too, and refused in its words."""
        if _HEADER_LENGTH in self.exchange.headers:
            return True
        if type(document) is not dict:
            return False
        if "inputs" in document:
            return _is_listing(document["inputs"]) or not ports.find("inputs")
        if document and (not ports or "b64" in document or any(map(ports.find, document))):
            return False
        raise InvalidRequest(
            f"Invalid JSON structure - Expected: 'inputs' of the request as an array, or values by the names of the "
            f"inputs ({ports}); Actual: the keys {short_repr(list(document))}"
        )

    def _plain_inputs(self, parsed: Any, ports: Ports, budget: DecodeBudget) -> list[Tensor]:
        if isinstance(parsed, _File):
            return parsed.to_inputs(ports, budget)
        if not is_records(parsed[0]):
            return inputs.from_json(parsed[0], ports, budget)
        self._records = SentRecords([parsed[0]], ports)
        for tensor in self._records.tensors:
            budget.declare(tensor.name, tensor.datatype, tensor.shape)
        return self._records.tensors

    def join(self, own: list[Tensor], members: list[Any], ports: Ports) -> list[Tensor]:
        if self._is_kserve(members[0][0], ports):
            return super().join(own, members, ports)
        documents = [document for document, _ in members]
        if self._records:
            with _as_own_errors():
                self._records = SentRecords(documents, ports)
            return self._records.tensors
        if type(documents[0]) is list:
            return [joined_from_json(own[0], documents)]
        return [joined_from_json(tensor, [document[tensor.name] for document in documents]) for tensor in own]

    def encoding_bytes(self, response: InferResponse) -> int:
        if not self._is_plain:
            return super().encoding_bytes(response)
        return nested_bytes(response.outputs) * (_RECORD_BYTES_PER_BYTE if self._records or self._ranking else 1)

    def encode(self, response: InferResponse, ids: Sequence[str]) -> list[Pieces]:
        if self._pipeline:
            self.reply_headers = [(MODEL_VERSION.encode(), response.model_version.encode())]
            return [[pipelines.reply_to(self._pipeline, response)]]
        if not self._is_plain:
            return super().encode(response, ids)
        outputs, members = {tensor.name: array_of_output(tensor) for tensor in response.outputs}, len(ids)
        for name, holds in (response.holds or {}).items():
            if holds == JSON and name in outputs:
                outputs[name] = as_documents(outputs[name])
        names = class_names_in(response.parameters) if response.parameters else {}
        # A group that fails here is encoded again member by member, and the failure is logged then.
        with _as_own_errors(response.model_name if members == 1 else None):
            if self._records:
                self._records.check(outputs, self._first_member, members)
            if self._ranking:
                key, column = "classes", answers.as_classes(outputs, names, self._ranking, members)
            elif self._records:
                key, column = "rows", answers.as_rows(outputs, names, members)
            else:
                key, column = "outputs", answers.by_name(outputs, members)
        document = {"model_name": response.model_name, "model_version": response.model_version, key: GAP}
        return [[text] for text in filled_with_ids(document, [column], ids)]

    def encode_member(self, response: InferResponse, place: int, request_id: str) -> Pieces:
        self._first_member = place
        return super().encode_member(response, place, request_id)


def _is_listing(inputs: Any) -> bool:
    """Whether it is KServe's list of tensors. A model's own input may be called `inputs` too."""
    return type(inputs) is list and bool(inputs) and type(inputs[0]) is dict and "b64" not in inputs[0]


@contextmanager
def _as_own_errors(model: str | None = "") -> Iterator[None]:
    """The code for tables is the SDK's, and raises its errors."""
    try:
        yield
    except corkage_client.InvalidRequest as error:
        raise InvalidRequest(str(error)) from None
    except corkage_client.Error as error:
        failure = InferenceFailed(str(error))
        if model is not None:
            log_failure(model, failure)
        raise failure from None
