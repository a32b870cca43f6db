#!/bin/bash
# Corkage over REST alone, like its peers. Switches: CORKAGE (the command), FLAGS, ACCURACY (such as cosine=0.995).
. "$(dirname "$(realpath "$0")")/../common.sh"
[ -z "${ACCURACY:-}" ] || FLAGS+=" --accuracy {\"${ACCURACY/=/\":}}"
exec "${CORKAGE:-corkage}" --model_path "$MODELS/$NAMES" --model_name "$NAMES" \
  --rest_port "$REST" --rest_bind_address 127.0.0.1 ${FLAGS:-}
