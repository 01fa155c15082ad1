# Scrapes the Helm chart's pods in Prometheus's own Kubernetes cluster. Put Tandem's ca.pem beside this file.
rule_files: [alerts.yaml]

scrape_configs:
  - job_name: tandem-proxy
    kubernetes_sd_configs: [{ role: pod, selectors: [{ role: pod, label: app.kubernetes.io/name=tandem }] }]
    relabel_configs:
      - { action: keep, source_labels: [__meta_kubernetes_pod_container_port_name], regex: http }
      - { target_label: instance, source_labels: [__meta_kubernetes_pod_name] }
      - { target_label: site, source_labels: [__meta_kubernetes_pod_label_tandem_site] }

  # Each node needs its own job. A node's certificate holds the node's name, not its pod's address, and a job
  # can verify only one name.
  - job_name: dc1-1
    scheme: https
    tls_config: { ca_file: ca.pem, server_name: dc1-1 }
    kubernetes_sd_configs: [{ role: pod, selectors: [{ role: pod, field: metadata.name=dc1-1 }] }]
    relabel_configs: &node
      - action: keep
        source_labels:
          - __meta_kubernetes_pod_label_app_kubernetes_io_name
          - __meta_kubernetes_pod_container_port_name
        regex: tandem;https
      - { target_label: job, replacement: tandem-node }
      - { target_label: instance, source_labels: [__meta_kubernetes_pod_name] }
      # A node's metrics use the label `site` for the site that a value is about, so its own site needs another.
      - { target_label: node_site, source_labels: [__meta_kubernetes_pod_label_tandem_site] }
  - job_name: dc1-2
    scheme: https
    tls_config: { ca_file: ca.pem, server_name: dc1-2 }
    kubernetes_sd_configs: [{ role: pod, selectors: [{ role: pod, field: metadata.name=dc1-2 }] }]
    relabel_configs: *node
  - job_name: dc2-1
    scheme: https
    tls_config: { ca_file: ca.pem, server_name: dc2-1 }
    kubernetes_sd_configs: [{ role: pod, selectors: [{ role: pod, field: metadata.name=dc2-1 }] }]
    relabel_configs: *node
  - job_name: dc2-2
    scheme: https
    tls_config: { ca_file: ca.pem, server_name: dc2-2 }
    kubernetes_sd_configs: [{ role: pod, selectors: [{ role: pod, field: metadata.name=dc2-2 }] }]
    relabel_configs: *node
  - job_name: dc3-1
    scheme: https
    tls_config: { ca_file: ca.pem, server_name: dc3-1 }
    kubernetes_sd_configs: [{ role: pod, selectors: [{ role: pod, field: metadata.name=dc3-1 }] }]
    relabel_configs: *node
