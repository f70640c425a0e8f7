# Adds the sidecar to every Deployment, StatefulSet and DaemonSet that has the label sidelane/inject.
# The pod's annotation sidelane/file is the whole ini file, so any change of it rolls the pods.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: sidecar.yaml
    target:
      kind: Deployment|StatefulSet|DaemonSet
      labelSelector: sidelane/inject
  # Gives the captured ranges to the library of the preload component.
  - path: capture.yaml
    target:
      kind: Deployment|StatefulSet|DaemonSet
      labelSelector: sidelane/inject,sidelane/preload=true
  # The preload component is done with it, and a second application would bring the same again.
  - target: {kind: ConfigMap, name: sidelane-preload-settings}
    patch: "{apiVersion: v1, kind: ConfigMap, metadata: {name: any}, $patch: delete}"
