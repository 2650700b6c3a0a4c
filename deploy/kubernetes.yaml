# Three nodes on an etcd that you already run. Set the image, the etcd and the sizes, then:
#
#   kubectl create secret generic tensortier --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f deploy/kubernetes.yaml
#
# Clients connect to tensortier:7400 with that token. docs/deployment.md has the rest.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tensortier
data:
  node.toml: |
    [node]
    listen = "0.0.0.0:7400"
    admin = "0.0.0.0:7401"

    [dram]
    capacity = "8GiB"

    [file]
    paths = ["/data/tier"]
    capacity = "90GiB"

    [cluster]
    name = "tensortier"
    etcd = ["http://etcd:2379"]
    # Longer than a pod takes to restart, so that only the changed values are copied afterwards.
    repair_delay = "5m"

    [security]
    token_file = "/run/secrets/tensortier/token"

    [log]
    format = "json"
---
# The service is headless, since a client gets the map from any node and then connects to each pod.
apiVersion: v1
kind: Service
metadata:
  name: tensortier
  labels: {app.kubernetes.io/name: tensortier}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: tensortier}
  ports:
    - {name: tcp, port: 7400}
    - {name: quic, port: 7400, protocol: UDP}
    - {name: admin, port: 7401}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tensortier
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: tensortier}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tensortier
spec:
  serviceName: tensortier
  replicas: 3
  selector:
    matchLabels: {app.kubernetes.io/name: tensortier}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tensortier}
    spec:
      # Longer than file.flush_timeout, so that a stopping node can write DRAM to its disk.
      terminationGracePeriodSeconds: 60
      # The variables of service links would start with TENSORTIER_, like those of settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      affinity:
        # Placement ignores hosts, so two pods on one host could hold both copies of a value.
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: tensortier}
      containers:
        - name: node
          # Build it from the Dockerfile, and push it to your registry.
          image: tensortier:0.1.0
          command: [tensortier, serve, --config, /etc/tensortier/node.toml]
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: TENSORTIER_NODE_ID
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - {name: TENSORTIER_DRAM_PATH, value: "/host-shm/$(POD_NAMESPACE).$(TENSORTIER_NODE_ID)"}
            - {name: TENSORTIER_NODE_ADVERTISE, value: "$(POD_IP):7400"}
            # For commands run with kubectl exec.
            - {name: TENSORTIER_ADDRESS, value: "$(POD_IP):7400"}
            - {name: TENSORTIER_TOKEN_FILE, value: /run/secrets/tensortier/token}
          ports:
            - {name: tcp, containerPort: 7400}
            - {name: quic, containerPort: 7400, protocol: UDP}
            - {name: admin, containerPort: 7401}
          # Allows ten minutes to allocate DRAM, read the file tier and join the cluster.
          startupProbe:
            httpGet: {path: "/readyz?node_only=true", port: admin}
            periodSeconds: 2
            failureThreshold: 300
          # /healthz does not depend on etcd, so an outage of etcd does not restart the nodes.
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # With node_only, this pod stays ready while another pod's keys are unavailable.
          readinessProbe:
            httpGet: {path: "/readyz?node_only=true", port: admin}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: "4", memory: 12Gi}
            limits: {memory: 12Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/tensortier, readOnly: true}
            - {name: token, mountPath: /run/secrets/tensortier, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: dram, mountPath: /host-shm}
            # For the shared-memory socket.
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: tensortier}}
        - {name: token, secret: {secretName: tensortier, defaultMode: 288}} # 0440
        - {name: tmp, emptyDir: {}}
        # The DRAM tier outlives the pod here, and takes the host's memory until its directory is deleted.
        # Where host paths are forbidden, use `emptyDir: {medium: Memory}`, which outlives only the container.
        - {name: dram, hostPath: {path: /dev/shm, type: Directory}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
