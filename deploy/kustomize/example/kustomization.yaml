apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - deployment.yaml

components:
  - ../sidecar

images:
  - { name: plumbline, newName: my-registry/plumbline, newTag: 0.1.0 }

configMapGenerator:
  - name: plumbline
    files: [plumbline.toml]
    options:
      # With a hash in its name, each edit would restart the engine. Plumbline reloads it instead.
      disableNameSuffixHash: true
