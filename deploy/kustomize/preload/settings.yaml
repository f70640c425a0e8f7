apiVersion: v1
kind: ConfigMap
metadata:
  name: sidelane-preload-settings
  annotations:
    config.kubernetes.io/local-config: "true"
data:
  mount:
    name: sidelane-preload
    mountPath: /sidelane-preload
    readOnly: true
  library: /sidelane-preload/$PLATFORM/libsidelane-preload.so
  captureMount:
    name: sidelane-capture
    mountPath: /sidelane-capture
    readOnly: true
  capture: "@/sidelane-capture/ranges"
