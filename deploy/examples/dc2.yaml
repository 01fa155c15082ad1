# Two nodes and two proxies. The annotations are those of external-dns, and of Google Cloud for
# an internal load balancer. Give your own provider's, or it will be a public one.
site: dc2
nodes:
  serviceType: LoadBalancer
  serviceAnnotations:
    dc2-1:
      external-dns.alpha.kubernetes.io/hostname: dc2-1.tandem.example.com
      networking.gke.io/load-balancer-type: Internal
    dc2-2:
      external-dns.alpha.kubernetes.io/hostname: dc2-2.tandem.example.com
      networking.gke.io/load-balancer-type: Internal
