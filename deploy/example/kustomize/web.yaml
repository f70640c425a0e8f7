apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
  labels: {sidelane/inject: web, sidelane/preload: "true"}
spec:
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web, sidelane/inject: web}
      annotations:
        sidelane/file: |
          [proxy]
          admin = 0.0.0.0:9471
          secret_file = /etc/sidelane-credentials/secret

          [route redis]
          listen = 127.0.0.1:6379
          peer = db-sidelane:7471
    spec:
      containers:
        - name: app
          image: redis:7
          command: [redis-cli, -r, "-1", -i, "1", incr, visits]
          securityContext:
            runAsNonRoot: true
            runAsUser: 999
            allowPrivilegeEscalation: false
            seccompProfile: {type: RuntimeDefault}
            capabilities: {drop: [ALL]}
