# docs/kubernetes.md is the guide. The chart has not run on a cluster with nodes.

# snp or tdx launch a confidential VM in each pod. simulated runs without a VM, and hides nothing.
platform: snp
# Required: your build of images/container/appliance.Containerfile.
image: ""
imagePullSecrets: []
replicas: 2
# For each replica. The number of CPUs is part of the SNP measurement.
cpus: 4
memoryGiB: 16

# Keys of the config file, as in docs/operating.md. `model` or `models` is required.
# A change restarts the replicas one by one, unless it is to `quota`.
config: {}
#  model: HuggingFaceTB/SmolLM2-360M-Instruct
#  quota: {tokens_per_minute: 100000}
#  store: {s3: {bucket: anchorite, region: eu-west-1}}
#  vm: {vcpu_type: EPYC-Genoa}

# By name, with the keys of a [[tenant]]. A change restarts nothing.
tenants: {}
#  acme: {public_key: HEX, quota: {weight: 2}, suspended: false}

# The image's signed release, for tenants who trust its publisher: --set-file release=FILE
release: ""

# Names of Secrets that you make.
secrets:
  # AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and perhaps AWS_SESSION_TOKEN.
  s3: ""
  # HF_TOKEN, for a model that needs it.
  huggingFace: ""
  # simulator.key, so that simulated replicas sign under one root.
  simulator: ""

# The names under which a device plugin offers /dev/kvm and, for SNP, /dev/sev.
# KubeVirt offers the second only with its feature gate WorkloadEncryptionSEV.
devices:
  kvm: devices.kubevirt.io/kvm
  sev: devices.kubevirt.io/sev
  # A GPU bound to vfio-pci, such as nvidia.com/GH100_H100_PCIE. It needs a GPU image.
  gpu: ""
# The node's folder that holds qgs.socket, of Intel's quote service. It is not mounted
# if you set config.vm.quote_service.
quoteServiceFolder: /var/run/tdx-qgs
# The id of the node's group `qgsd`, which alone may open that socket. 0 adds no group.
quoteServiceGroup: 0
# A seccomp profile on the nodes, in place of the runtime's default, which refuses vsock.
seccompProfile: ""

# Each replica's own volume: usage records, collateral, the model, and its copy during the boot.
storage:
  size: 50Gi
  className: ""

# A stopping replica first serves on for this long, so that the balancer has found the one that
# was replaced before it. Keep it above the time for which the cluster's DNS caches answers.
stopDelaySeconds: 35
# Then running requests have this long to finish.
drainSeconds: 30
# For the model's download and the boot.
startSeconds: 1800
# Replicas that an eviction may take at once.
maxUnavailable: 1

# By default, the label that Node Feature Discovery gives to nodes with the platform's TEE.
nodeSelector: {}
tolerations: []
affinity: {}
# By default, replicas prefer different nodes and zones.
topologySpreadConstraints: []
priorityClassName: ""
podAnnotations: {}
# Merged over what follows from cpus, memoryGiB and devices.
resources: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

balancer:
  image: docker.io/library/haproxy:3.2-alpine
  replicas: 2
  # The most replicas that it looks for. Scaling within this does not restart it.
  slots: 16
  clusterDomain: cluster.local
  service:
    type: ClusterIP
    port: 8443
    annotations: {}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []

# Only the balancer and these peers reach a replica. Metrics show the tenants' names.
networkPolicy:
  enabled: true
  metricsFrom: []
  #  - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
