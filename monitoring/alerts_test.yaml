# promtool test rules monitoring/alerts_test.yaml
# Each test has a series that must fire, and others close to it that must not.
rule_files: [alerts.yaml]
tests:
  - name: only a Corkage that stays down
    interval: 1m
    input_series:
      - {series: 'up{job="j", instance="down"}', values: 1 1 0x30}
      - {series: 'corkage_bytes_in_flight{job="j", instance="down"}', values: 0 0 stale}
      - {series: 'up{job="j", instance="well"}', values: 1x30}
      - {series: 'corkage_bytes_in_flight{job="j", instance="well"}', values: 0x30}
      - {series: 'up{job="other", instance="other"}', values: 0x30}
    alert_rule_test:
      - {alertname: CorkageDown, eval_time: 3m}
      - alertname: CorkageDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: j, instance: down}
            exp_annotations: {summary: down does not answer scrapes}

  - name: a model that never loads, not one that loads slowly
    interval: 1m
    input_series:
      - {series: 'corkage_model_ready{instance="a", name="broken"}', values: 0x20}
      - {series: 'corkage_model_ready{instance="a", name="slow"}', values: 0x8 1x12}
    alert_rule_test:
      - {alertname: CorkageModelNotReady, eval_time: 8m}
      - alertname: CorkageModelNotReady
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, name: broken}
            exp_annotations: {summary: broken is not served by a}

  - name: loads that fail every five minutes, not one failure
    interval: 1m
    input_series:
      - {series: 'corkage_load_failures_total{instance="a", name="broken"}', values: 0 1x4 2x4 3x4 4x4 5x4}
      - {series: 'corkage_load_failures_total{instance="a", name="once"}', values: 0 1x25}
    alert_rule_test:
      - {alertname: CorkageLoadsFailing, eval_time: 9m}
      - alertname: CorkageLoadsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, name: broken}
            exp_annotations: {summary: broken keeps failing to load on a; GET /v1/config says why}

  - name: the share of failures, over all replicas and inferences only
    interval: 1m
    input_series:
      - {series: 'ovms_requests_fail{instance="a", name="bad", method="ModelInfer"}', values: 0+60x15}
      - {series: 'ovms_requests_success{instance="a", name="bad", method="ModelInfer"}', values: 0+240x15}
      - {series: 'ovms_requests_fail{instance="b", name="bad", method="ModelInfer"}', values: 0x15}
      - {series: 'ovms_requests_success{instance="b", name="bad", method="ModelInfer"}', values: 0+300x15}
      - {series: 'ovms_requests_fail{name="good", method="ModelInfer"}', values: 0+4x15}
      - {series: 'ovms_requests_success{name="good", method="ModelInfer"}', values: 0+96x15}
      - {series: 'ovms_requests_fail{name="good", method="ModelReady"}', values: 0+100x15}
      - {series: 'ovms_requests_fail{name="good", method="GetModelStatus"}', values: 0+100x15}
      - {series: 'ovms_requests_fail{name="predicted", method="Predict"}', values: 0+20x15}
      - {series: 'ovms_requests_success{name="predicted", method="Predict"}', values: 0+80x15}
      - {series: 'ovms_requests_fail{name="streamed", method="ModelInferStream"}', values: 0+30x15}
      - {series: 'ovms_requests_success{name="streamed", method="ModelInferStream"}', values: 0+70x15}
      - {series: 'ovms_requests_fail{name="idle", method="ModelInfer"}', values: 0x15}
      - {series: 'ovms_requests_success{name="idle", method="ModelInfer"}', values: 0x15}
    alert_rule_test:
      - alertname: CorkageRequestsFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, name: bad}
            exp_annotations: {summary: 10% of the requests to bad fail}
          - exp_labels: {severity: warning, name: predicted}
            exp_annotations: {summary: 20% of the requests to predicted fail}
          - exp_labels: {severity: warning, name: streamed}
            exp_annotations: {summary: 30% of the requests to streamed fail}

  - name: a graph that fails often
    interval: 1m
    input_series:
      - {series: 'ovms_graph_error{name="often"}', values: 0+12x15}
      - {series: 'ovms_graph_error{name="seldom"}', values: 0+3x15}
    alert_rule_test:
      - alertname: CorkageGraphFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, name: often}
            exp_annotations: {summary: The graph often fails more than once in ten seconds}

  - name: lasting overload, not a burst or the clients' mistakes
    interval: 1m
    input_series:
      - {series: 'corkage_requests_refused_total{job="j", reason="queue_full"}', values: 0+5x15}
      - {series: 'corkage_requests_refused_total{job="j", reason="timeout"}', values: 0 0 500x13}
      - {series: 'corkage_requests_refused_total{job="j", reason="unauthenticated"}', values: 0+5x15}
    alert_rule_test:
      - {alertname: CorkageOverloaded, eval_time: 3m}
      - alertname: CorkageOverloaded
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: j, reason: queue_full}
            exp_annotations: {summary: j refuses requests (queue_full); add replicas}

  - name: waits are in microseconds
    interval: 1m
    input_series:
      - {series: 'ovms_wait_for_infer_req_time_us_bucket{name="slow", le="708235"}', values: 0+80x20}
      - {series: 'ovms_wait_for_infer_req_time_us_bucket{name="slow", le="1274823"}', values: 0+100x20}
      - {series: 'ovms_wait_for_infer_req_time_us_bucket{name="slow", le="+Inf"}', values: 0+100x20}
      - {series: 'ovms_wait_for_infer_req_time_us_bucket{name="quick", le="708235"}', values: 0+97x20}
      - {series: 'ovms_wait_for_infer_req_time_us_bucket{name="quick", le="1274823"}', values: 0+100x20}
      - {series: 'ovms_wait_for_infer_req_time_us_bucket{name="quick", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - alertname: CorkageQueueSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, name: slow}
            exp_annotations: {summary: One request in twenty waits over a second for slow}

  - name: file descriptors, of Corkage only
    interval: 1m
    input_series:
      - {series: 'process_open_fds{instance="full"}', values: 900x10}
      - {series: 'process_max_fds{instance="full"}', values: 1000x10}
      - {series: 'corkage_bytes_in_flight{instance="full"}', values: 0x10}
      - {series: 'process_open_fds{instance="well"}', values: 700x10}
      - {series: 'process_max_fds{instance="well"}', values: 1000x10}
      - {series: 'corkage_bytes_in_flight{instance="well"}', values: 0x10}
      - {series: 'process_open_fds{instance="other"}', values: 900x10}
      - {series: 'process_max_fds{instance="other"}', values: 1000x10}
    alert_rule_test:
      - alertname: CorkageFilesRunningOut
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: full}
            exp_annotations: {summary: full uses 90% of its file descriptors}

  - name: a difference for an hour, even one from before the first scrape, and no near tie
    interval: 1m
    input_series:
      - {series: 'corkage_spot_checks_total{name="late", outcome="different"}', values: 0x70 1x80}
      - {series: 'corkage_spot_checks_total{name="early", outcome="different"}', values: 1x150}
      - {series: 'corkage_spot_checks_total{name="well", outcome="different"}', values: 0x150}
      - {series: 'corkage_spot_checks_total{name="well", outcome="unsteady"}', values: 0+1x150}
    alert_rule_test:
      - alertname: CorkageAnswersDiffer
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, name: early, outcome: different}
            exp_annotations:
              summary: A live answer of early differed from its reference's; GET /v1/config says what followed
      - alertname: CorkageAnswersDiffer
        eval_time: 75m
        exp_alerts:
          - exp_labels: {severity: warning, name: late, outcome: different}
            exp_annotations:
              summary: A live answer of late differed from its reference's; GET /v1/config says what followed
      - {alertname: CorkageAnswersDiffer, eval_time: 140m}
