apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      initContainers:
        - name: sidelane
          image: sidelane:0.3.0
          restartPolicy: Always
          args: [run, /etc/sidelane/sidelane.ini]
          ports:
            - {name: sidelane-admin, containerPort: 9471}
          startupProbe:
            httpGet: {path: /readyz, port: 9471}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: 9471}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: 9471}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec:
                command: [/usr/bin/sidelane, drain, "127.0.0.1:9471"]
          resources:
            requests: {cpu: 100m, memory: 32Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: sidelane-config, mountPath: /etc/sidelane, readOnly: true}
            - {name: sidelane-credentials, mountPath: /etc/sidelane-credentials, readOnly: true}
      volumes:
        - name: sidelane-config
          downwardAPI:
            items:
              - path: sidelane.ini
                fieldRef:
                  fieldPath: metadata.annotations['sidelane/file']
        - name: sidelane-credentials
          secret: {secretName: sidelane}
