# Sets the values that the other cases leave alone.
imagePullSecrets: [{name: registry}]
replicas: 3
config:
  model: /models/llama
  models: [{source: /models/encoder, name: embedder, aliases: [text-embedding-3-small]}]
  store: {s3: {bucket: blocks, region: eu-west-1, prefix: one}}
  timers: {cell_idle: 1m}
  vm: {vcpu_type: EPYC-Genoa, qemu_arguments: [-name, "one, two"]}
release: "two\nlines\n"
secrets: {s3: s3, huggingFace: hub}
storage: {size: 1Ti, className: fast}
nodeSelector: {pool: confidential}
tolerations: [{key: confidential, operator: Exists}]
affinity:
  podAntiAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: noisy}}}
topologySpreadConstraints:
  - topologyKey: rack
    maxSkew: 1
    whenUnsatisfiable: DoNotSchedule
    labelSelector: {matchLabels: {app.kubernetes.io/component: replica}}
priorityClassName: system-cluster-critical
podAnnotations: {prometheus.io/scrape: "true"}
resources: {limits: {cpu: 3}}
extraEnv: [{name: HF_ENDPOINT, value: "https://hub.example.com"}]
extraVolumes: [{name: models, persistentVolumeClaim: {claimName: models}}]
extraVolumeMounts: [{name: models, mountPath: /models, readOnly: true}]
balancer:
  service: {type: LoadBalancer, port: 443, annotations: {example.com/internal: "true"}}
  nodeSelector: {pool: edge}
  tolerations: [{key: edge, operator: Exists}]
networkPolicy:
  metricsFrom: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
