#!/bin/bash
# Infinity on ONNX Runtime. Switches: BATCH (max size), INT8 (for the 8-bit file).
. "$(dirname "$(realpath "$0")")/../common.sh"
# It may keep an optimised copy of the model under HF_HOME, and finds an ONNX file only in the current folder.
export {HF,INFINITY}_HOME="$LAB/text/infinity-home/$NAMES${INT8:+-int8}" HF_HUB_OFFLINE=1 DO_NOT_TRACK=1 INFINITY_ANONYMOUS_USAGE_STATS=0
cd "$MODELS/$NAMES${INT8:+-int8}-onnx"
exec "$LAB/text/infinity/bin/infinity_emb" v2 --model-id . --served-model-name "$NAMES" --engine optimum --device cpu \
  --pooling-method mean --batch-size "${BATCH:-32}" --no-bettertransformer --no-model-warmup --no-trust-remote-code \
  --url-prefix /v1 --host 127.0.0.1 --port "$REST" --log-level warning
