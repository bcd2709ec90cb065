# docs/how-to/kubernetes.md explains these. The chart makes no Secret, so none passes through Helm.

image:
  # Required: where you pushed the image, with a tag or, better, a digest.
  reference: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Listen on the pod's own address alone. "kubectl port-forward" then does not work.
podIPOnly: false

runner:
  enabled: true
  # Required: snp, tdx, kvm or none. The last two simulate, and hide nothing from the cluster.
  hardware: ""
  replicas: 3
  # The Secret that holds what "cloister serve export" wrote.
  secret: cloister-runner
  # For all guests of one pod together. The pod's resources follow from these.
  cpus: 4
  memory: 8Gi
  # How long a pod that is to stop may wait for its VMs. A sandbox lasts this long by default.
  drainSeconds: 86400
  # How long a VM waits for a client whose connection is lost.
  graceSeconds: 120
  # The names under which your device plugin offers /dev/kvm and /dev/sev.
  devices:
    kvm: devices.kubevirt.io/kvm
    sev: devices.kubevirt.io/sev
  # The nodes' groups that may use those devices, and the quote socket.
  groups: []
  # For tdx: the socket of Intel's Quote Generation Service on the node.
  quoteSocket: /var/run/tdx-qgs/qgs.socket
  # Uploads, scratch disks, checkpoints and usage. If not persistent, they end with the pod.
  storage:
    persistent: true
    size: 100Gi
    className: ""
  # A Service for each pod, for owners outside the cluster: LoadBalancer or NodePort.
  external:
    type: ""
    annotations: {}
  maxUnavailable: 1
  extraArgs: []
  extraEnv: []
  podAnnotations: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

broker:
  enabled: false
  # Whoever controls the cluster can read every secret of a broker that runs in it.
  # Set this to say that you accept that.
  trustCluster: false
  replicas: 2
  postgres:
    # Required: postgres://USER@HOST/DATABASE?sslmode=verify-full, with no password.
    url: ""
    # A Secret with the key "password", and one with "ca.crt". Either may be empty.
    passwordSecret: cloister-postgres
    caSecret: ""
  # A Secret with the key "master.key".
  masterKeySecret: cloister-master-key
  # In its place, a key in Vault: vault:https://HOST:8200/MOUNT/KEY. Give VAULT_TOKEN in extraEnv.
  masterKey: ""
  # Each pod's mark, which is a copy of the logs. Do not restore it with the database.
  storage:
    size: 10Gi
    className: ""
  # Fetch no collateral from AMD and Intel.
  offline: false
  service:
    type: ClusterIP
    annotations: {}
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}
  maxUnavailable: 1
  extraArgs: []
  extraEnv: []
  podAnnotations: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Each list holds the peers of a NetworkPolicy. An empty one allows nobody.
networkPolicy:
  enabled: true
  clients:
    - podSelector:
        matchLabels: {cloister-client: "true"}
  # Who may read /metrics, which names the runners' tenants.
  monitoring: []
  dns:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: kube-system}
      podSelector:
        matchLabels: {k8s-app: kube-dns}
  # Where jobs may connect, as far as their own rules allow, and brokers fetch collateral.
  internet:
    - ipBlock:
        cidr: 0.0.0.0/0
        except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
    - ipBlock:
        cidr: 2000::/3
  # Required with a broker.
  postgres: []
  postgresPort: 5432
  # Whole egress rules, such as for a proxy, a host given to --allow-map, or Vault.
  runnerEgress: []
  brokerEgress: []
