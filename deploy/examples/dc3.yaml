# The witness, which a 2 + 2 layout leaves out.
site: dc3
nodes:
  count: 1
  files: [node.toml, ca.pem, node.pem, node.key]
  serviceAnnotations:
    dc3-1: { external-dns.alpha.kubernetes.io/hostname: dc3-1.tandem.example.com }
proxies:
  count: 0
