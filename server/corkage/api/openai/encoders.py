"""Embeddings, rerank and tokenize."""

import base64
import uuid
from typing import Any

import numpy as np

from corkage.api.openai.replies import Context, JsonReply, Reply
from corkage.api.openai.schemas import EmbeddingsRequest, RerankRequest, TokenizeRequest
from corkage.errors import TooLarge
from corkage.tasks.encoders.embeddings import Embedder
from corkage.tasks.encoders.rerank import Reranker, RerankOptions
from corkage.tasks.encoders.servable import TextOptions
from corkage.tasks.servable import TextServable
from corkage.tasks.tokenization import check_count
from corkage.tensors.json_values import JSON_BYTES_PER_BYTE

# An entry of a reply's list takes about this many bytes while it is written, apart from its values.
_ENTRY_BYTES = 256
_MOST_PADDED_TOKENS = 2**24


async def embeddings(context: Context, request: EmbeddingsRequest) -> Reply:
    call = context.call
    options = TextOptions(request.dimensions, request.prompt_name, request.truncate)
    vectors, tokens = await call.ask((await call.task(Embedder)).embed, request.input, options)
    as_base64 = request.encoding_format == "base64"

    def document() -> dict[str, Any]:
        values = [base64.b64encode(each).decode() for each in vectors.astype("<f4")] if as_base64 else vectors
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(values)]
        return {"object": "list", "model": call.name, "data": data, "usage": _usage(tokens)}

    return JsonReply(document, vectors.nbytes * (2 if as_base64 else JSON_BYTES_PER_BYTE) + _ENTRY_BYTES * len(vectors))


async def rerank(context: Context, request: RerankRequest) -> Reply:
    call = context.call
    options = RerankOptions(request.truncate, request.max_tokens_per_doc, request.max_chunks_per_doc)
    check_count(len(request.documents))
    texts = request.texts()
    if len(request.rank_fields) > 1:
        call.memory.add(sum(map(len, texts)))
    scores, tokens = await call.ask((await call.task(Reranker)).score, request.query, texts, options)
    best = np.argsort(-scores, kind="stable")[: request.top_n].tolist()

    def document() -> dict[str, Any]:
        results = [{"index": index, "relevance_score": scores[index]} for index in best]
        for result in results if request.return_documents else ():
            result["document"] = request.returned(index := result["index"], texts[index])
        return {"id": str(uuid.uuid4()), "model": call.name, "results": results, "usage": _usage(tokens)}

    returned = sum(len(texts[index]) for index in best) * (2 if request.rank_fields else 1) * request.return_documents
    return JsonReply(document, returned + _ENTRY_BYTES * len(best))


async def tokenize(context: Context, request: TokenizeRequest) -> Reply:
    call = context.call
    task = await call.task(TextServable)  # type: ignore[type-abstract]
    texts = [request.text] if isinstance(request.text, str) else request.text
    rows = await task.tokenize(
        texts, call.memory, add_special_tokens=request.add_special_tokens, max_length=request.max_length
    )
    length = (request.max_length or max(map(len, rows), default=0)) if request.pad_to_max_length else 0
    if (padded := length * len(rows)) > _MOST_PADDED_TOKENS:
        raise TooLarge(f"Too much padding - Expected: at most {_MOST_PADDED_TOKENS} tokens in all; Actual: {padded}")
    padding_id = task.tokenizer.padding_id

    def document() -> dict[str, Any]:
        tokens = rows
        if length:
            sides = np.array([1, 0] if request.padding_side == "left" else [0, 1])
            tokens = [np.pad(row, sides * (length - len(row)), constant_values=padding_id) for row in rows]
        return {"tokens": tokens[0] if isinstance(request.text, str) else tokens}

    return JsonReply(document, 12 * (padded or sum(map(len, rows))) + _ENTRY_BYTES * len(rows))


def _usage(tokens: int) -> dict[str, int]:
    return {"prompt_tokens": tokens, "total_tokens": tokens}
