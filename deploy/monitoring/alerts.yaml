# These rules expect the nodes to be scraped as the job tandem-node, and the proxies as the job tandem-proxy
# with the label `site`. Each `runbook` annotation is a path in Tandem's repository and in its release archive.
groups:
  - name: tandem
    rules:
      - alert: TandemNodeDown
        expr: up{job="tandem-node"} == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "Node {{ $labels.instance }} does not answer"
          runbook: docs/runbook.md#nodes-and-sites
      # A pod that has been deleted is no longer a scrape target, so TandemNodeDown never fires for it.
      - alert: TandemTargetsGone
        expr: |
          count by (job, site, node_site) (last_over_time(up{job=~"tandem-node|tandem-proxy"}[1d]))
          unless count by (job, site, node_site) (up{job=~"tandem-node|tandem-proxy"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Site {{ $labels.site }}{{ $labels.node_site }} has no {{ $labels.job }} any more"
          runbook: docs/runbook.md#nodes-and-sites
      - alert: TandemNoQuorum
        expr: tandem_quorum == 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "Node {{ $labels.instance }} cannot reach a majority"
          runbook: docs/runbook.md#nodes-and-sites
      - alert: TandemClusterUnwell
        expr: max by (cluster, health) (tandem_cluster_health{health=~"blocked|partitioned|down"}) == 1
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "Cluster {{ $labels.cluster }} is {{ $labels.health }}"
          runbook: docs/runbook.md#brokers
      - alert: TandemClusterDegraded
        expr: max by (cluster, health) (tandem_cluster_health{health=~"degraded|unknown"}) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Cluster {{ $labels.cluster }} is {{ $labels.health }}"
          runbook: docs/runbook.md#brokers
      - alert: TandemConfigError
        expr: max by (cluster) (tandem_cluster_config_errors) > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Cluster {{ $labels.cluster }} has a configuration error"
          runbook: docs/runbook.md#brokers
      - alert: TandemTrafficMoved
        expr: max(increase(tandem_events_total{kind="moved"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Publishers have moved to another cluster"
          runbook: docs/runbook.md#traffic-has-moved
      - alert: TandemPairNotReady
        expr: min by (pair) (tandem_pair_ready) == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Pair {{ $labels.pair }} is not ready to fail over"
          runbook: docs/runbook.md#readiness-and-drills
      - alert: TandemLinkDropping
        expr: max by (pair) (delta(tandem_link_dropped_messages[10m])) > 0
        labels: { severity: critical }
        annotations:
          summary: "A link of {{ $labels.pair }} is dropping messages"
          runbook: docs/runbook.md#readiness-and-drills
      - alert: TandemDrillFailed
        expr: max(increase(tandem_drills_total{passed="false"}[1h])) > 0
        labels: { severity: warning }
        annotations:
          summary: "A drill has failed"
          runbook: docs/runbook.md#readiness-and-drills
      - alert: TandemCopiesFailing
        expr: max by (cluster) (tandem_copies_failing) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No copies can be made of the messages on {{ $labels.cluster }}"
          runbook: docs/runbook.md#protected-queues
      - alert: TandemMessagesUnprotected
        expr: min by (cluster, vhost, queue) (tandem_protected_uncopied) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Messages in {{ $labels.queue }} on {{ $labels.cluster }} have no copy"
          runbook: docs/runbook.md#protected-queues
      - alert: TandemCopiesLate
        expr: max by (cluster) (tandem_copy_lag_seconds) > 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Copies of the messages on {{ $labels.cluster }} are over a second late"
          runbook: docs/runbook.md#protected-queues
      - alert: TandemRecoveryStuck
        expr: max by (cluster) (tandem_recovery_running) == 1
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "The recovery of {{ $labels.cluster }} does not end"
          runbook: docs/runbook.md#protected-queues
      - alert: TandemTooFewProxies
        expr: sum by (site) (up{job="tandem-proxy"}) < 2
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Site {{ $labels.site }} has fewer than two proxies"
          runbook: docs/runbook.md#proxies
      - alert: TandemProxyCutOff
        expr: tandem_proxy_control_plane == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Proxy {{ $labels.instance }} reaches no node"
          runbook: docs/runbook.md#proxies
      - alert: TandemCredentialExpiring
        expr: max by (kind) (tandem_credentials_expiring) > 0
        labels: { severity: warning }
        annotations:
          summary: "A {{ $labels.kind }} ends soon"
          runbook: docs/runbook.md#rotate-certificates-and-tokens
      - alert: TandemProxyCertificateExpiring
        expr: tandem_proxy_certificates_expiring > 0
        labels: { severity: warning }
        annotations:
          summary: "A certificate of proxy {{ $labels.instance }} ends soon"
          runbook: docs/runbook.md#rotate-certificates-and-tokens
      - alert: TandemAlertsStuck
        expr: tandem_alerts_waiting > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The webhook does not take the alerts of {{ $labels.instance }}"
          runbook: docs/runbook.md#alerts
