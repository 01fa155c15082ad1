# The site, as `tandem init` was given it. Its pods are SITE-1, SITE-2 and so on, as its nodes are, and
# each needs a Secret of its name with the files of its folder.
site: ""

image:
  # Built from deploy/Dockerfile.
  repository: tandem
  # By default, the chart's appVersion.
  tag: ""
  # Such as [{ name: registry-login }].
  pullSecrets: []

# For every pod.
podAnnotations: {}

nodes:
  count: 2
  # The port of the addresses that `tandem init` was given. HTTPS is 100 higher.
  port: 7400
  # Each node has a Service of its own, at which every other node must reach it. By default it is a
  # ClusterIP. With LoadBalancer, see that it is an internal one.
  serviceType: ""
  # By node, the annotations of its Service, such as those that fix its address or its DNS name.
  serviceAnnotations: {}
  # The files in its Secret. A witness has no seal.key.
  files: [node.toml, ca.pem, node.pem, node.key, seal.key]
  storage: 5Gi
  resources:
    requests: { cpu: 250m, memory: 256Mi }

proxies:
  # At least two, or none in a witness site.
  count: 2
  # A Secret with proxy.toml and ca.pem.
  secret: tandem-proxy
  port: 5672
  # How long a proxy that is stopping still takes clients, until the Service sends it no more.
  stopDelaySeconds: 10
  # More flags, such as [--route, orders].
  flags: []
  resources:
    requests: { cpu: 250m, memory: 128Mi }

# By default, the cluster's.
storageClass: ""
# Pods of one kind never share a value of this label.
spreadBy: kubernetes.io/hostname
