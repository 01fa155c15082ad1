# The witness, which a 2 + 2 layout leaves out. See dc1.yaml for the annotations.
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
