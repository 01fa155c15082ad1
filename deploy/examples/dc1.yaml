# Two nodes and two proxies. The annotations are those of external-dns.
site: dc1
nodes:
  serviceAnnotations:
    dc1-1: { external-dns.alpha.kubernetes.io/hostname: dc1-1.tandem.example.com }
    dc1-2: { external-dns.alpha.kubernetes.io/hostname: dc1-2.tandem.example.com }
