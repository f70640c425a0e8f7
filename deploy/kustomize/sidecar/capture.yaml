apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      initContainers:
        - name: sidelane
          env:
            - {name: SIDELANE_CAPTURE_FILE, value: /sidelane-capture/ranges}
          volumeMounts:
            - {name: sidelane-capture, mountPath: /sidelane-capture}
      volumes:
        - name: sidelane-capture
          emptyDir: {}
