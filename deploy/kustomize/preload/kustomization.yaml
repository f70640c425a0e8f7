# Loads the library into all containers of the workloads that have the label sidelane/preload=true.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [settings.yaml]
patches:
  - path: preload.yaml
    target:
      kind: Deployment|StatefulSet|DaemonSet
      labelSelector: sidelane/preload=true
replacements:
  - source: {name: sidelane-preload-settings, fieldPath: data.mount}
    targets:
      - select: {labelSelector: sidelane/preload=true, group: apps}
        fieldPaths: ["spec.template.spec.containers.*.volumeMounts.[name=sidelane-preload]"]
        options: {create: true}
  - source: {name: sidelane-preload-settings, fieldPath: data.library}
    targets:
      - select: {labelSelector: sidelane/preload=true, group: apps}
        fieldPaths: ["spec.template.spec.containers.*.env.[name=LD_PRELOAD].value"]
        options: {create: true, delimiter: ":", index: 99}  # after any that are there
  - source: {name: sidelane-preload-settings, fieldPath: data.captureMount}
    targets:
      - select: {labelSelector: sidelane/preload=true, group: apps}
        fieldPaths: ["spec.template.spec.containers.*.volumeMounts.[name=sidelane-capture]"]
        options: {create: true}
  - source: {name: sidelane-preload-settings, fieldPath: data.capture}
    targets:
      - select: {labelSelector: sidelane/preload=true, group: apps}
        fieldPaths: ["spec.template.spec.containers.*.env.[name=SIDELANE_CAPTURE].value"]
        options: {create: true}
