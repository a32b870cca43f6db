#!/bin/bash
# llama-server. Switches: INT8 (for an encoder's 8-bit file).
# An input has to fit into one physical batch, and each slot gets an equal share of the context.
. "$(dirname "$(realpath "$0")")/../common.sh"
encoder="--parallel 16 --ctx-size 8192 --batch-size 512 --ubatch-size 512"
case $NAMES in
  chat) own="--parallel 8 --ctx-size 4096" ;;
  embed) own="--embeddings $encoder" ;;
  rerank) own="--reranking $encoder" ;;
esac
exec "$LAB/text/llama/bin/llama-server" --model "$MODELS/$NAMES${INT8:+-int8}.gguf" $own --alias "$NAMES" --host 127.0.0.1 \
  --port "$REST" --threads "$(nproc)" --threads-http 20 --cache-ram 0 --offline --no-webui --log-verbosity 1
