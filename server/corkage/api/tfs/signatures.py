"""A model's metadata in TensorFlow's terms."""

from typing import Any

from corkage.core.service import Service
from corkage.telemetry.counters import CallLabels

API = "TensorFlowServing"
SIGNATURES_TYPE = "type.googleapis.com/tensorflow.serving.SignatureDefMap"
DTYPES = {
    "BOOL": "DT_BOOL",
    "BYTES": "DT_STRING",
    "FP16": "DT_HALF",
    "BF16": "DT_BFLOAT16",
    "FP32": "DT_FLOAT",
    "FP64": "DT_DOUBLE",
    **{f"{kind}{bits}": f"DT_{kind}{bits}" for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)},
}


async def signatures(service: Service, name: str, version: str, interface: str) -> tuple[str, dict[str, Any]]:
    """The version that answers, and its SignatureDefMap as protobuf's JSON."""
    answering, metadata = await service.model_metadata(name, version, CallLabels(API, interface, "GetModelMetadata"))
    sides = {side: {port["name"]: _tensor_info(port) for port in metadata[side]} for side in ("inputs", "outputs")}
    return str(answering), {"signatureDef": {"serving_default": {**sides, "methodName": ""}}}


def _tensor_info(port: dict[str, Any]) -> dict[str, Any]:
    shape = {"dim": [{"size": str(size), "name": ""} for size in port["shape"]], "unknownRank": False}
    return {"name": port["name"], "dtype": DTYPES.get(port["datatype"], "DT_INVALID"), "tensorShape": shape}
