# A client of the chart's Redis, or of any that a sidecar offers as db-sidelane.
#   kubectl apply -k deploy/example/kustomize
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [web.yaml]
components: [../../kustomize/preload, ../../kustomize/sidecar]
images:
  - {name: sidelane, newName: registry.example/sidelane}
