apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      initContainers:
        - name: sidelane-preload
          image: sidelane:0.3.0
          args: [preload, /sidelane-preload]
          resources:
            requests: {cpu: 250m, memory: 64Mi}
            limits: {cpu: 250m, memory: 64Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: sidelane-preload, mountPath: /sidelane-preload}
      volumes:
        - name: sidelane-preload
          emptyDir: {}
        - name: sidelane-capture
          emptyDir: {}
