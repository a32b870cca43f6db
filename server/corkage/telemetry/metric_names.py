"""Every metric, with its type and meaning. Names with `ovms_` match OVMS's, whose counters have no `_total`."""

from corkage.errors import short_repr, suggestion

METRICS = {
    "ovms_requests_success": ("counter", "Requests that were answered."),
    "ovms_requests_fail": ("counter", "Requests that failed."),
    "ovms_request_time_us": ("histogram", "Microseconds from decoding an inference request to its answer."),
    "ovms_inference_time_us": ("histogram", "Microseconds in the engine or the Python code."),
    "ovms_wait_for_infer_req_time_us": ("histogram", "Microseconds in the queue."),
    "ovms_streams": ("gauge", "The engine's streams."),
    "ovms_current_requests": ("gauge", "Requests in progress."),
    "ovms_infer_req_queue_size": ("gauge", "Inferences that may run at once."),
    "ovms_infer_req_active": ("gauge", "Inferences that are running."),
    "ovms_requests_accepted": ("counter", "Requests that entered a graph."),
    "ovms_requests_rejected": ("counter", "Requests that a graph did not let in."),
    "ovms_responses": ("counter", "A graph's replies."),
    "ovms_graph_error": ("counter", "Failures within a graph."),
    "ovms_current_graphs": ("gauge", "Runs of a graph in progress."),
    "ovms_graph_processing_time_us": ("histogram", "Microseconds that a run of a graph lived."),
    "corkage_queue_depth": ("gauge", "Requests that wait for a slot."),
    "corkage_batch_size": ("histogram", "Rows in each run of a model with dynamic batching; otherwise 1."),
    "corkage_time_to_first_token_us": (
        "histogram",
        "Microseconds until a language model's first token, queue included.",
    ),
    "corkage_time_per_token_us": ("histogram", "Microseconds from one of an answer's tokens to the next."),
    "corkage_prompt_tokens_total": ("counter", "Tokens in the prompts that were answered."),
    "corkage_generated_tokens_total": ("counter", "Tokens that were generated."),
    "corkage_kv_cache_bytes": ("gauge", "The size of a language model's cache, as of its last step."),
    "corkage_kv_cache_used_bytes": ("gauge", "The part of it that running answers hold."),
    "corkage_requests_refused_total": ("counter", "Requests that were turned away at a limit or for their key."),
    "corkage_load_failures_total": ("counter", "Attempts to load a version that failed."),
    "corkage_model_ready": ("gauge", "1 if a wanted model can be called, else 0."),
    "corkage_model_loaded": ("gauge", "1 if a wanted model is in memory, else 0."),
    "corkage_loads_total": ("counter", "Versions that were loaded."),
    "corkage_evictions_total": ("counter", "Times that a model was freed for being idle, or to keep to the limit."),
    "corkage_load_wait_time_us": ("histogram", "Microseconds that a request waited for its model to load."),
    "corkage_spot_checks_total": ("counter", "Live answers that were picked to be checked, by what was found."),
    "corkage_routed_share": ("gauge", "A version's part of the requests that name none."),
    "corkage_shadow_copies_total": ("counter", "A shadow's copies of requests, by what became of them."),
    "corkage_shadow_largest_difference": ("gauge", "The largest gap between its values and the served ones."),
    "corkage_shadow_rows_total": ("counter", "Rows of scores that it was compared on."),
    "corkage_shadow_same_top_class_total": ("counter", "Those rows in which it had the served top class."),
    "corkage_shadow_median_time_us": ("gauge", "The median microseconds that recent copies ran, on each side."),
    "corkage_node_queue_time_us": ("histogram", "Microseconds that a call of a graph's node waited."),
    "corkage_node_run_time_us": ("histogram", "Microseconds that it ran."),
    "corkage_bytes_in_flight": ("gauge", "Bytes held for requests, from their arrival until their reply is sent."),
    "process_cpu_seconds_total": ("counter", "CPU time of the serving processes."),
    "process_resident_memory_bytes": ("gauge", "Their resident memory."),
    "process_virtual_memory_bytes": ("gauge", "Their virtual memory."),
    "process_open_fds": ("gauge", "Their open files."),
    "process_max_fds": ("gauge", "The limit on those."),
    "process_start_time_seconds": ("gauge", "When the server started."),
}
DEFAULT_METRICS = tuple(name for name in METRICS if not name.startswith("ovms_infer_req_"))


def check_metric_name(name: str) -> str:
    if name not in METRICS:
        raise ValueError(f"there is no metric {short_repr(name)}{suggestion(name, METRICS)}")
    return name
