#!/bin/bash
# MLServer with a model in its own library. Switches: WORKERS (parallel_workers), BATCH (max size; 0 = off),
# BATCH_TIME (s), TORCH_THREADS, OMP_NUM_THREADS. RUNTIME and URI name the model, which is served as NAMES.
. "$(dirname "$(realpath "$0")")/common.sh"
cat > settings.json <<END
{"host": "127.0.0.1", "http_port": $REST, "grpc_port": $GRPC, "debug": false,
 "parallel_workers": ${WORKERS:-0}, "metrics_endpoint": null, "gzip_enabled": false}
END
mkdir "$NAMES"
cat > "$NAMES/model-settings.json" <<END
{"name": "$NAMES", "implementation": "$RUNTIME", "max_batch_size": ${BATCH:-0},
 "max_batch_time": ${BATCH_TIME:-0.001}, "parameters": {"uri": "$URI"}}
END
exec "$LAB/mlx/bin/mlserver" start .
