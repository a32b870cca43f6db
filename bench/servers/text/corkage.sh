#!/bin/bash
# Corkage over REST alone, like its peers. Switches: CORKAGE (the command), FLAGS.
. "$(dirname "$(realpath "$0")")/../common.sh"
exec "${CORKAGE:-corkage}" --model_path "$MODELS/$NAMES" --model_name "$NAMES" \
  --rest_port "$REST" --rest_bind_address 127.0.0.1 ${FLAGS:-}
