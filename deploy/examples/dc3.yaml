# Helm values for the witness's site, with one node and no proxy. A 2 + 2 layout does not need this file.
# dc1.yaml explains the annotations.
site: dc3
nodes:
  count: 1
  files: [node.toml, ca.pem, node.pem, node.key]
  serviceType: LoadBalancer
  serviceAnnotations:
    dc3-1:
      external-dns.alpha.kubernetes.io/hostname: dc3-1.tandem.example.com
      networking.gke.io/load-balancer-type: Internal
proxies:
  count: 0
