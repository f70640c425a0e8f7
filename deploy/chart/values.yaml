# The sidecar reaches pods in three ways: the release's own workload, injection by label, and the
# template "sidelane.podTemplate" in a chart of yours. The defaults offer a Redis server to peers.

# The value of the label sidelane/inject: by default the release's name, or RELEASE-ALIAS under an
# alias. The Deployment has this name, and the other objects INSTANCE-sidelane.
instance: ""
commonLabels: {}
# Further namespaces in which the release's pods run. Each must exist, and have the Secret.
namespaces: []

image:
  repository: sidelane
  tag: ""  # the chart's appVersion
  digest: ""  # sha256:..., which overrides the tag
  pullPolicy: IfNotPresent
imagePullSecrets: []  # [{name: registry}]

# Keys for [proxy], over those that the chart sets: listen, admin and the credentials.
# Write them as in the file, such as `transport: rdma, tcp`.
proxy: {}

# The rest of the ini file. Routes and services change without a restart.
# ${SIDELANE_DB_HOST:-db} is a pod's annotation sidelane/db-host, or else "db".
config: |
  [service redis]
  backend = localhost:6379

# Runs `sidelane check` in a Job before an install or upgrade changes anything.
configCheck: true

# For the sidecar, which also has POD_NAME, POD_NAMESPACE, POD_IP and NODE_NAME.
extraEnv: []

# Loads the library into the application's containers, for rings and for capture with no privilege.
preload:
  enabled: false
  # The application's image loads the library itself, so the chart only gives it the captured ranges.
  inImage: false

credentials:
  # A Secret that you create, and that peers share.
  secretName: sidelane
  # secret: its keys are `secret` and, during a rotation, `old-secret`.
  # certificates: its keys are tls.crt, tls.key and ca.crt, as cert-manager writes them.
  kind: secret

# With an issuer, a Certificate is the credentials. Its Secret is INSTANCE-sidelane-tls, unless
# credentials.secretName has been changed.
certManager:
  issuerRef: {}  # {name: mesh, kind: ClusterIssuer}
  # Beside the Service's names. One with ${POD_NAMESPACE} is for each namespace. Any other is only
  # for the one that it names, as in orders.shop.svc or /ns/shop/, or else for the release's own.
  dnsNames: []
  uris: []

ports:
  peer: auto  # 7471 in a pod that has a service. A number is always open, and 0 never
  admin: 9471
ipv6: false  # listens on [::], for both families; an IPv6-only cluster needs it

resources:
  requests:
    cpu: 100m
    memory: 32Mi
# In a pod of the Guaranteed class the sidecar requests its limits, by default these or its own
# requests, whichever are more.
guaranteedLimits:
  cpu: 500m
  memory: 256Mi

# The sidecar's user: a number, or `platform` to name none. `auto` is 65532 except on OpenShift.
runAsUser: auto
# Whether pods may have Istio's proxy, which takes over HTTP probes. `auto` looks for its API.
istio: auto

rdma:
  # With neither a resource nor a claim, links use tcp. With one that no node has, pods stay Pending.
  resource: ""  # of the RDMA device plugin, such as rdma/hca
  claimTemplate: ""  # or, with DRA (1.34, or 1.31 with its gate), a ResourceClaimTemplate
  claim: ""  # or a ResourceClaim that the pods share
  network: ""  # a Multus NetworkAttachmentDefinition, if RDMA has a network of its own

# The headless Service by which peers find these pods: INSTANCE-sidelane, with dashes for any dots,
# or sidelane-INSTANCE if that starts with a digit.
service:
  enabled: true
  publishNotReadyAddresses: false

# How long a pod with a service keeps serving after it is deleted. Set it above the DNS cache's
# TTL, such as to 40, where minReadySeconds cannot be set.
drainDelaySeconds: 0
# Its application gets SIGTERM once the peers have acknowledged the drain, and this much later.
appDelaySeconds: 0

workload:
  enabled: true
  replicas: 1
  minReadySeconds: auto  # with a service 40: cluster DNS caches for 30 s, and peers resolve every 5 s
  strategy: {}
  terminationGracePeriodSeconds: 30
  podLabels: {}
  podAnnotations: {}
  serviceAccountName: ""
  automountServiceAccountToken: true
  securityContext: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  resources: {}  # pod-level; the sidecar's are added to them
  volumes: []
  initContainers: []
  containers:
    - name: redis
      image: redis:7
      # Only the sidecar's authenticated peers reach it. To require a password too, set requirepass.
      command: [redis-server, --bind, 127.0.0.1, "-::1", --protected-mode, "no", --save, ""]
      securityContext:
        runAsNonRoot: true
        runAsUser: 999  # on OpenShift, give containers that name no user
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
        seccompProfile:
          type: RuntimeDefault

# Adds the sidecar to new pods that have the label sidelane/inject=INSTANCE.
# It needs MutatingAdmissionPolicy.
injection:
  enabled: false

# For Prometheus Operator and Grafana's sidecar, which select by these labels. The rules and the
# dashboard cover every sidecar, so enable them in one release.
podMonitor:
  enabled: false
  labels: {}
  interval: ""
prometheusRule:
  enabled: false
  labels: {}
dashboard:
  enabled: false
  labels: {}  # by default grafana_dashboard: "1"

# Admits peers and scrapes. Every other port of these pods is then closed, unless a policy opens it.
networkPolicy:
  enabled: false
  peersFrom: []  # by default every pod with the label sidelane/inject in the release's namespaces
  adminFrom: []  # by default the namespace `monitoring`
  extraIngress: []

# Pod Security "restricted" refuses each of the following.
hostNetwork: false
ipcLock: false  # lifts the limit on locked memory; the sidecar then runs as root
shmDirectory: ""  # a directory on the node that user 65532 may write, for shm between its pods
capture: false  # installs nftables rules for the routes' `capture` keys, with NET_ADMIN
