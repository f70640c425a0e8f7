# A Redis client and a Redis server that talk over RDMA, with no change to either.
#   kubectl create secret generic sidelane --from-literal=secret=$(openssl rand -hex 32)
#   kubectl apply -f two-services.yaml
#   kubectl exec deploy/web -c sidelane -- sidelane status
apiVersion: v1
kind: ConfigMap
metadata:
  name: db
data:
  sidelane.ini: |
    [proxy]
    listen = 0.0.0.0:7471
    admin = 0.0.0.0:9471
    secret_file = /etc/sidelane-credentials/secret

    [service redis]
    backend = 127.0.0.1:6379
---
apiVersion: v1
kind: Service
metadata:
  name: db
spec:
  clusterIP: None  # headless: the name stands for every pod, and each gets a link
  selector: {app: db}
  ports:
    - {name: peer, port: 7471}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: db
spec:
  minReadySeconds: 40  # the previous pod stays until clients have resolved the new one
  selector:
    matchLabels: {app: db}
  template:
    metadata:
      labels: {app: db}
    spec:
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: sidelane
          image: sidelane:0.3.0
          restartPolicy: Always  # a native sidecar: it starts first and stops last
          startupProbe:
            httpGet: {path: /readyz, port: 9471}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: 9471}
          livenessProbe:
            httpGet: {path: /healthz, port: 9471}
          lifecycle:
            preStop:
              exec:
                command: [/usr/bin/sidelane, drain]
          resources:
            limits:
              # Your RDMA device plugin's resource. While no node has it, the pod stays Pending.
              # Remove it here and below, and links use tcp.
              rdma/hca: 1
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/sidelane}
            - {name: credentials, mountPath: /etc/sidelane-credentials}
      containers:
        - name: app
          image: redis:7
          # Only the sidecar's authenticated peers reach it. To require a password too, set requirepass.
          command: [redis-server, --bind, 127.0.0.1, --protected-mode, "no", --save, ""]
          lifecycle:
            preStop:
              httpGet: {path: "/drained?timeout=25", port: 9471}  # until peers know of the drain
          securityContext:
            runAsUser: 999
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - name: config
          configMap: {name: db}
        - name: credentials
          secret: {secretName: sidelane}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: web
data:
  sidelane.ini: |
    [proxy]
    admin = 0.0.0.0:9471
    secret_file = /etc/sidelane-credentials/secret

    [route redis]
    listen = 127.0.0.1:6379
    peer = db:7471
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: sidelane
          image: sidelane:0.3.0
          restartPolicy: Always
          startupProbe:
            httpGet: {path: /readyz, port: 9471}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: 9471}
          livenessProbe:
            httpGet: {path: /healthz, port: 9471}
          lifecycle:
            preStop:
              exec:
                command: [/usr/bin/sidelane, drain]
          resources:
            limits:
              rdma/hca: 1
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/sidelane}
            - {name: credentials, mountPath: /etc/sidelane-credentials}
      containers:
        - name: app
          image: redis:7
          command: [redis-cli, -r, "-1", -i, "1", incr, visits]
          securityContext:
            runAsUser: 999
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - name: config
          configMap: {name: web}
        - name: credentials
          secret: {secretName: sidelane}
