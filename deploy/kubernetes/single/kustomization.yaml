# One gateway on SQLite. It needs a Secret named `gateway`: see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - ingress.yaml
  - service.yaml
  - volume.yaml
images:
  - name: gateway
    newName: registry.example.com/gateway
    newTag: 0.1.0
configMapGenerator:
  - name: gateway
    files: [gateway.toml]
    # Under a fixed name, an edit reaches the running pods and restarts nothing.
    options: { disableNameSuffixHash: true }
