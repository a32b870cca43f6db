# Alert rules for Prometheus. For its operator, put `groups` under the `spec` of a PrometheusRule.
groups:
  - name: corkage
    rules:
      # A target that is down shows no metrics, so it is known as Corkage by those that it had before.
      - alert: CorkageDown
        expr: up == 0 and on (job, instance) last_over_time(corkage_bytes_in_flight[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"

      - alert: CorkageModelNotReady
        expr: corkage_model_ready == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }} is not served by {{ $labels.instance }}"

      # Tries come up to five minutes apart. The last good version may still serve.
      - alert: CorkageLoadsFailing
        expr: increase(corkage_load_failures_total[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} keeps failing to load on {{ $labels.instance }}; GET /v1/config says why"

      # The second part is for a difference that was found before the first scrape.
      - alert: CorkageAnswersDiffer
        expr: |
          increase(corkage_spot_checks_total{outcome="different"}[1h]) > 0
            or (corkage_spot_checks_total{outcome="different"} > 0 unless corkage_spot_checks_total offset 1h)
        labels: {severity: warning}
        annotations:
          summary: "A live answer of {{ $labels.name }} differed from its reference's; GET /v1/config says what followed"

      # Every method counts that is not a question about the model.
      - alert: CorkageRequestsFailing
        expr: |
          sum by (namespace, job, name) (rate(ovms_requests_fail{method!~".*(Metadata|Ready|Status)"}[5m]))
            / sum by (namespace, job, name) (
              rate(ovms_requests_fail{method!~".*(Metadata|Ready|Status)"}[5m])
                + rate(ovms_requests_success{method!~".*(Metadata|Ready|Status)"}[5m])
            ) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.name }} fail"

      - alert: CorkageGraphFailing
        expr: sum by (namespace, job, name) (rate(ovms_graph_error[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The graph {{ $labels.name }} fails more than once in ten seconds"

      - alert: CorkageOverloaded
        expr: |
          sum by (namespace, job, reason) (
            rate(corkage_requests_refused_total{reason=~"queue_full|timeout|bytes_in_flight"}[2m])
          ) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} refuses requests ({{ $labels.reason }}); add replicas"

      - alert: CorkageQueueSlow
        expr: |
          histogram_quantile(0.95, sum by (namespace, job, name, le) (rate(ovms_wait_for_infer_req_time_us_bucket[5m])))
            > 1e6
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in twenty waits over a second for {{ $labels.name }}"

      - alert: CorkageFilesRunningOut
        expr: process_open_fds / process_max_fds > 0.8 and on (job, instance) corkage_bytes_in_flight
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its file descriptors"
