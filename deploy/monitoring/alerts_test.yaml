# For `promtool test rules`. Each alert is silent at first, and fires once its fault has lasted.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="tandem-node",node_site="dc1"}', values: 1 1 stale }
      - { series: 'up{job="tandem-node",node_site="dc2"}', values: 1x9 }
      - { series: 'up{job="tandem-proxy",site="dc1"}', values: 1 1 stale }
      - { series: 'up{job="tandem-proxy",site="dc2"}', values: 1x9 }
    alert_rule_test:
      - { alertname: TandemTargetsGone, eval_time: 1m }
      - alertname: TandemTargetsGone
        eval_time: 8m
        exp_alerts:
          - exp_labels: { job: tandem-node, node_site: dc1, severity: critical }
            exp_annotations: { summary: Site dc1 has no tandem-node any more, runbook: "docs/runbook.md#nodes-and-sites" }
          - exp_labels: { job: tandem-proxy, site: dc1, severity: critical }
            exp_annotations: { summary: Site dc1 has no tandem-proxy any more, runbook: "docs/runbook.md#nodes-and-sites" }
  - interval: 1m
    input_series:
      - { series: 'up{job="tandem-node",instance="n"}', values: 1 0x9 }
    alert_rule_test:
      - { alertname: TandemNodeDown, eval_time: 1m }
      - alertname: TandemNodeDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: { job: tandem-node, instance: n, severity: warning }
            exp_annotations: { summary: Node n does not answer, runbook: "docs/runbook.md#nodes-and-sites" }
  - interval: 1m
    input_series:
      - { series: 'tandem_quorum{instance="n"}', values: 1 0x9 }
    alert_rule_test:
      - { alertname: TandemNoQuorum, eval_time: 1m }
      - alertname: TandemNoQuorum
        eval_time: 8m
        exp_alerts:
          - exp_labels: { instance: n, severity: critical }
            exp_annotations: { summary: Node n cannot reach a majority, runbook: "docs/runbook.md#nodes-and-sites" }
  - interval: 1m
    input_series:
      - { series: 'tandem_cluster_health{cluster="a",site="dc1",health="down"}', values: 0 1x9 }
      - { series: 'tandem_cluster_health{cluster="a",site="dc1",health="healthy"}', values: 1 0x9 }
    alert_rule_test:
      - { alertname: TandemClusterUnwell, eval_time: 1m }
      - alertname: TandemClusterUnwell
        eval_time: 8m
        exp_alerts:
          - exp_labels: { cluster: a, health: down, severity: critical }
            exp_annotations: { summary: Cluster a is down, runbook: "docs/runbook.md#brokers" }
  - interval: 1m
    input_series:
      - { series: 'tandem_cluster_health{cluster="a",site="dc1",health="degraded"}', values: 0 1x9 }
    alert_rule_test:
      - { alertname: TandemClusterDegraded, eval_time: 1m }
      - alertname: TandemClusterDegraded
        eval_time: 8m
        exp_alerts:
          - exp_labels: { cluster: a, health: degraded, severity: warning }
            exp_annotations: { summary: Cluster a is degraded, runbook: "docs/runbook.md#brokers" }
  - interval: 1m
    input_series:
      - { series: 'tandem_cluster_config_errors{cluster="a",site="dc1"}', values: 0 2x9 }
    alert_rule_test:
      - { alertname: TandemConfigError, eval_time: 1m }
      - alertname: TandemConfigError
        eval_time: 8m
        exp_alerts:
          - exp_labels: { cluster: a, severity: warning }
            exp_annotations: { summary: Cluster a has a configuration error, runbook: "docs/runbook.md#brokers" }
  - interval: 1m
    input_series:
      - { series: 'tandem_events_total{kind="moved"}', values: 0 0 1x8 }
    alert_rule_test:
      - { alertname: TandemTrafficMoved, eval_time: 1m }
      - alertname: TandemTrafficMoved
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: Publishers have moved to another cluster, runbook: "docs/runbook.md#traffic-has-moved" }
  - interval: 1m
    input_series:
      - { series: 'tandem_pair_ready{pair="main"}', values: 1 0x9 }
    alert_rule_test:
      - { alertname: TandemPairNotReady, eval_time: 1m }
      - alertname: TandemPairNotReady
        eval_time: 8m
        exp_alerts:
          - exp_labels: { pair: main, severity: warning }
            exp_annotations: { summary: Pair main is not ready to fail over, runbook: "docs/runbook.md#readiness-and-drills" }
  - interval: 1m
    input_series:
      - { series: 'tandem_link_dropped_messages{pair="main"}', values: 3 3 9x8 }
    alert_rule_test:
      - { alertname: TandemLinkDropping, eval_time: 1m }
      - alertname: TandemLinkDropping
        eval_time: 8m
        exp_alerts:
          - exp_labels: { pair: main, severity: critical }
            exp_annotations: { summary: A link of main is dropping messages, runbook: "docs/runbook.md#readiness-and-drills" }
  - interval: 1m
    input_series:
      - { series: 'tandem_drills_total{passed="false"}', values: 0 0 1x8 }
    alert_rule_test:
      - { alertname: TandemDrillFailed, eval_time: 1m }
      - alertname: TandemDrillFailed
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: A drill has failed, runbook: "docs/runbook.md#readiness-and-drills" }
  - interval: 1m
    input_series:
      - { series: 'up{job="tandem-proxy",site="dc1",instance="p"}', values: 1x10 }
      - { series: 'up{job="tandem-proxy",site="dc1",instance="q"}', values: 1 0x9 }
    alert_rule_test:
      - { alertname: TandemTooFewProxies, eval_time: 1m }
      - alertname: TandemTooFewProxies
        eval_time: 8m
        exp_alerts:
          - exp_labels: { site: dc1, severity: critical }
            exp_annotations: { summary: Site dc1 has fewer than two proxies, runbook: "docs/runbook.md#proxies" }
  - interval: 1m
    input_series:
      - { series: 'tandem_proxy_control_plane{instance="p"}', values: 1 0x9 }
    alert_rule_test:
      - { alertname: TandemProxyCutOff, eval_time: 1m }
      - alertname: TandemProxyCutOff
        eval_time: 8m
        exp_alerts:
          - exp_labels: { instance: p, severity: warning }
            exp_annotations: { summary: Proxy p reaches no node, runbook: "docs/runbook.md#proxies" }
  - interval: 1m
    input_series:
      - { series: 'tandem_alerts_waiting{instance="n"}', values: 0 3x9 }
    alert_rule_test:
      - { alertname: TandemAlertsStuck, eval_time: 1m }
      - alertname: TandemAlertsStuck
        eval_time: 8m
        exp_alerts:
          - exp_labels: { instance: n, severity: warning }
            exp_annotations: { summary: The webhook does not take the alerts of n, runbook: "docs/runbook.md#alerts" }
  - interval: 1m
    input_series:
      - { series: 'tandem_copies_failing{cluster="a"}', values: 0 1x20 }
    alert_rule_test:
      - { alertname: TandemCopiesFailing, eval_time: 1m }
      - alertname: TandemCopiesFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: { cluster: a, severity: critical }
            exp_annotations: { summary: No copies can be made of the messages on a, runbook: "docs/runbook.md#protected-queues" }
  - interval: 1m
    input_series:
      - { series: 'tandem_protected_uncopied{cluster="a",vhost="/",queue="q"}', values: 0 3x20 }
    alert_rule_test:
      - { alertname: TandemMessagesUnprotected, eval_time: 1m }
      - alertname: TandemMessagesUnprotected
        eval_time: 15m
        exp_alerts:
          - exp_labels: { cluster: a, vhost: /, queue: q, severity: warning }
            exp_annotations: { summary: Messages in q on a have no copy, runbook: "docs/runbook.md#protected-queues" }
  - interval: 1m
    input_series:
      - { series: 'tandem_copy_lag_seconds{cluster="a"}', values: 0.03 2x20 }
    alert_rule_test:
      - { alertname: TandemCopiesLate, eval_time: 1m }
      - alertname: TandemCopiesLate
        eval_time: 15m
        exp_alerts:
          - exp_labels: { cluster: a, severity: warning }
            exp_annotations: { summary: Copies of the messages on a are over a second late, runbook: "docs/runbook.md#protected-queues" }
  - interval: 1m
    input_series:
      - { series: 'tandem_recovery_running{cluster="a"}', values: 0 1x20 }
    alert_rule_test:
      - { alertname: TandemRecoveryStuck, eval_time: 1m }
      - alertname: TandemRecoveryStuck
        eval_time: 15m
        exp_alerts:
          - exp_labels: { cluster: a, severity: critical }
            exp_annotations: { summary: The recovery of a does not end, runbook: "docs/runbook.md#protected-queues" }
  - interval: 1m
    input_series:
      - { series: 'tandem_credentials_expiring{kind="token"}', values: 0 0 1x20 }
      - { series: 'tandem_proxy_certificates_expiring{instance="p"}', values: 0 0 1x20 }
    alert_rule_test:
      - { alertname: TandemCredentialExpiring, eval_time: 1m }
      - { alertname: TandemProxyCertificateExpiring, eval_time: 1m }
      - alertname: TandemCredentialExpiring
        eval_time: 5m
        exp_alerts:
          - exp_labels: { kind: token, severity: warning }
            exp_annotations: { summary: A token ends soon, runbook: "docs/runbook.md#rotate-certificates-and-tokens" }
      - alertname: TandemProxyCertificateExpiring
        eval_time: 5m
        exp_alerts:
          - exp_labels: { instance: p, severity: warning }
            exp_annotations: { summary: A certificate of proxy p ends soon, runbook: "docs/runbook.md#rotate-certificates-and-tokens" }
