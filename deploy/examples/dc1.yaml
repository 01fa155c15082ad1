# Helm values for site dc1, with two nodes and two proxies.
# The first annotation of each Service is for external-dns. The second makes the load balancer an internal
# one on Google Cloud. Replace it with your own provider's, or the load balancer will be public.
site: dc1
nodes:
  serviceType: LoadBalancer
  serviceAnnotations:
    dc1-1:
      external-dns.alpha.kubernetes.io/hostname: dc1-1.tandem.example.com
      networking.gke.io/load-balancer-type: Internal
    dc1-2:
      external-dns.alpha.kubernetes.io/hostname: dc1-2.tandem.example.com
      networking.gke.io/load-balancer-type: Internal
