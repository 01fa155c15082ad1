# Two nodes and two proxies. The annotations are those of external-dns.
site: dc2
nodes:
  serviceAnnotations:
    dc2-1: { external-dns.alpha.kubernetes.io/hostname: dc2-1.tandem.example.com }
    dc2-2: { external-dns.alpha.kubernetes.io/hostname: dc2-2.tandem.example.com }
