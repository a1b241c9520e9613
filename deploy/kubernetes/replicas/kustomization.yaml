# Several gateways on a PostgreSQL that you provide. The host, image and config are those of ../single.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../single
  - disruption-budget.yaml
  - volume.yaml
patches:
  - path: deployment.yaml
  - patch: |
      $patch: delete
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: { name: gateway }
