# promtool test rules deploy/alerts.test.yml
#
# Each alert is silent at first, and then fires. An alert about one node fires only for node a.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'tensortier_cluster_unavailable_slots{job="tensortier", instance="a"}', values: 0 12x20}
      - {series: 'tensortier_cluster_unavailable_slots{job="tensortier", instance="b"}', values: 0 12x20}
    alert_rule_test:
      - {alertname: TensortierSlotsUnavailable, eval_time: 1m}
      - alertname: TensortierSlotsUnavailable
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: tensortier, severity: critical}
            exp_annotations: {summary: "12 slots have no complete copy up, so their retained keys are unavailable."}

  - interval: 1m
    input_series:
      - {series: 'tensortier_cluster_lease_held{job="tensortier", instance="a"}', values: 1 0x20}
      - {series: 'tensortier_cluster_lease_held{job="tensortier", instance="b"}', values: 1x20}
    alert_rule_test:
      - {alertname: TensortierLeaseLost, eval_time: 1m}
      - alertname: TensortierLeaseLost
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: tensortier, instance: a, severity: critical}
            exp_annotations: {summary: "a has no lease from etcd, and serves no retained keys."}

  - interval: 1m
    input_series:
      - {series: 'tensortier_cluster_under_replicated_slots{job="tensortier", instance="a"}', values: 0 40x20}
      - {series: 'tensortier_cluster_under_replicated_slots{job="tensortier", instance="b"}', values: 0 38x20}
    alert_rule_test:
      - {alertname: TensortierUnderReplicated, eval_time: 15m}
      - alertname: TensortierUnderReplicated
        eval_time: 17m
        exp_alerts:
          - exp_labels: {job: tensortier, severity: warning}
            exp_annotations: {summary: "40 slots have fewer copies than cluster.replicas."}

  - interval: 1m
    input_series:
      - {series: 'tensortier_cluster_nodes{job="tensortier", instance="a", state="down"}', values: 0 1x20}
      - {series: 'tensortier_cluster_nodes{job="tensortier", instance="b", state="down"}', values: 0 1x20}
      - {series: 'tensortier_cluster_nodes{job="tensortier", instance="a", state="up"}', values: 3 2x20}
    alert_rule_test:
      - {alertname: TensortierNodeDown, eval_time: 5m}
      - alertname: TensortierNodeDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: tensortier, severity: warning}
            exp_annotations: {summary: "Nodes that the cluster's map has down: 1."}

  - interval: 1m
    input_series:
      - {series: 'up{job="tensortier", instance="a"}', values: 1 0x20}
      - {series: 'up{job="tensortier", instance="b"}', values: 1x20}
      - {series: 'up{job="other", instance="c"}', values: 0x20}
    alert_rule_test:
      - {alertname: TensortierScrapeFailing, eval_time: 5m}
      - alertname: TensortierScrapeFailing
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: tensortier, instance: a, severity: warning}
            exp_annotations: {summary: "a gives no metrics."}

  - interval: 1m
    input_series:
      - {series: 'tensortier_uptime_seconds{job="tensortier", instance="a"}', values: 60 5 65 5 65 5 65}
      - {series: 'tensortier_uptime_seconds{job="tensortier", instance="b"}', values: 60 5+60x6}
    alert_rule_test:
      - {alertname: TensortierRestarting, eval_time: 4m}
      - alertname: TensortierRestarting
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: tensortier, instance: a, severity: warning}
            exp_annotations: {summary: "a has restarted 3 times in half an hour."}

  - interval: 1m
    input_series:
      - {series: 'tensortier_checksum_failures_total{job="tensortier", instance="a"}', values: 0 0 0 1x20}
      - {series: 'tensortier_checksum_failures_total{job="tensortier", instance="b"}', values: 4x20}
    alert_rule_test:
      - {alertname: TensortierChecksumFailures, eval_time: 2m}
      - alertname: TensortierChecksumFailures
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: tensortier, instance: a, severity: critical}
            exp_annotations: {summary: "a has found damaged values."}

  - interval: 1m
    input_series:
      - {series: 'tensortier_file_errors_total{job="tensortier", instance="a"}', values: 0 0 0 1x20}
      - {series: 'tensortier_file_errors_total{job="tensortier", instance="b"}', values: 4x20}
    alert_rule_test:
      - {alertname: TensortierFileErrors, eval_time: 2m}
      - alertname: TensortierFileErrors
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: tensortier, instance: a, severity: warning}
            exp_annotations: {summary: "A disk of a fails."}

  - interval: 1m
    input_series:
      - {series: 'tensortier_gpu_errors_total{job="tensortier", instance="a"}', values: 0 0 0 1x20}
      - {series: 'tensortier_gpu_errors_total{job="tensortier", instance="b"}', values: 4x20}
    alert_rule_test:
      - {alertname: TensortierGpuErrors, eval_time: 2m}
      - alertname: TensortierGpuErrors
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: tensortier, instance: a, severity: warning}
            exp_annotations: {summary: "Copies to or from the GPU of a fail."}

  - interval: 1m
    input_series:
      - {series: 'tensortier_object_errors_total{job="tensortier", instance="a"}', values: 0+5x20}
      - {series: 'tensortier_object_errors_total{job="tensortier", instance="b"}', values: 0 9x20}
    alert_rule_test:
      - {alertname: TensortierObjectStoreErrors, eval_time: 10m}
      - alertname: TensortierObjectStoreErrors
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: tensortier, instance: a, severity: warning}
            exp_annotations: {summary: "Requests of a to the object store keep failing."}

  - interval: 1m
    input_series:
      - {series: 'tensortier_refusals_total{job="tensortier", instance="a"}', values: 0+5x20}
      - {series: 'tensortier_refusals_total{job="tensortier", instance="b"}', values: 0 9x20}
    alert_rule_test:
      - {alertname: TensortierPutsRefused, eval_time: 10m}
      - alertname: TensortierPutsRefused
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: tensortier, instance: a, severity: warning}
            exp_annotations: {summary: "a keeps answering puts with FULL."}

  - interval: 1m
    input_series:
      - {series: 'tensortier_spill_drops_total{job="tensortier", instance="a"}', values: 0+11x20}
      - {series: 'tensortier_spill_drops_total{job="tensortier", instance="b"}', values: 0+9x20}
      - {series: 'tensortier_puts_total{job="tensortier", instance="a"}', values: 0+100x20}
      - {series: 'tensortier_puts_total{job="tensortier", instance="b"}', values: 0+100x20}
    alert_rule_test:
      - {alertname: TensortierSpillDrops, eval_time: 15m}
      - alertname: TensortierSpillDrops
        eval_time: 17m
        exp_alerts:
          - exp_labels: {job: tensortier, instance: a, severity: warning}
            exp_annotations: {summary: "Over a tenth of the puts to a are evicted before they reach a disk."}

  - interval: 1m
    input_series:
      - {series: 'tensortier_slow_requests_total{job="tensortier", instance="a"}', values: 0+11x20}
      - {series: 'tensortier_slow_requests_total{job="tensortier", instance="b"}', values: 0+9x20}
      - {series: 'tensortier_request_duration_seconds_count{job="tensortier", instance="a", operation="get"}', values: 0+500x20}
      - {series: 'tensortier_request_duration_seconds_count{job="tensortier", instance="b", operation="get"}', values: 0+500x20}
      - {series: 'tensortier_request_duration_seconds_count{job="tensortier", instance="a", operation="put"}', values: 0+500x20}
      - {series: 'tensortier_request_duration_seconds_count{job="tensortier", instance="b", operation="put"}', values: 0+500x20}
    alert_rule_test:
      - {alertname: TensortierSlowRequests, eval_time: 10m}
      - alertname: TensortierSlowRequests
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: tensortier, instance: a, severity: warning}
            exp_annotations: {summary: "Over 1% of the requests to a take longer than log.slow_request."}

  - interval: 1m
    input_series:
      - {series: 'tensortier_connections{job="tensortier", instance="a"}', values: 10 91x20}
      - {series: 'tensortier_connections{job="tensortier", instance="b"}', values: 89x20}
      - {series: 'tensortier_max_connections{job="tensortier", instance="a"}', values: 100x20}
      - {series: 'tensortier_max_connections{job="tensortier", instance="b"}', values: 100x20}
    alert_rule_test:
      - {alertname: TensortierConnectionsNearLimit, eval_time: 5m}
      - alertname: TensortierConnectionsNearLimit
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: tensortier, instance: a, severity: warning}
            exp_annotations: {summary: "a uses over 90% of node.max_connections."}

  - interval: 1m
    input_series:
      - {series: 'tensortier_cluster_nodes{job="tensortier", instance="a", state="disk_failed"}', values: 0 1x20}
      - {series: 'tensortier_cluster_nodes{job="tensortier", instance="a", state="unreachable"}', values: 0x20}
    alert_rule_test:
      - {alertname: TensortierNodeFailing, eval_time: 1m}
      - alertname: TensortierNodeFailing
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: tensortier, state: disk_failed, severity: warning}
            exp_annotations: {summary: "Nodes that are disk_failed, and have stepped down: 1."}

  - interval: 1m
    input_series:
      - {series: 'tensortier_lossy_restarts_total{job="tensortier", instance="a"}', values: 0 1x20}
      - {series: 'tensortier_uptime_seconds{job="tensortier", instance="a"}', values: 9000 10+60x20}
      - {series: 'tensortier_lossy_restarts_total{job="tensortier", instance="b"}', values: 1x20}
      - {series: 'tensortier_uptime_seconds{job="tensortier", instance="b"}', values: 9000+60x20}
    alert_rule_test:
      - {alertname: TensortierValuesLost, eval_time: 0m}
      - alertname: TensortierValuesLost
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: tensortier, instance: a, severity: warning}
            exp_annotations: {summary: "a may have lost retained values when it last stopped."}

  - interval: 1m
    input_series:
      - {series: 'tensortier_cache_asked_blocks_total{job="tensortier", instance="a", namespace="kv"}', values: 0+1000x40}
      - {series: 'tensortier_cache_missed_blocks_total{job="tensortier", instance="a", namespace="kv", cause="evicted"}', values: 0+500x40}
      - {series: 'tensortier_cache_missed_blocks_total{job="tensortier", instance="a", namespace="kv", cause="node_away"}', values: 0+10x20 400+200x19}
    alert_rule_test:
      - {alertname: TensortierBlocksUnreachable, eval_time: 20m}
      - alertname: TensortierBlocksUnreachable
        eval_time: 38m
        exp_alerts:
          - exp_labels: {job: tensortier, severity: warning}
            exp_annotations: {summary: "Over 5% of the blocks that engines ask for miss because a node does not answer."}
