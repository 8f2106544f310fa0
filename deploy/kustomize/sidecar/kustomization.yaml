# Adds Plumbline to each Deployment labelled `plumbline/sidecar: "true"`, whose first container is
# vLLM or trtllm-serve on port 8000. It reads the ConfigMap `plumbline`, as in ../example.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - path: sidecar.yaml
    target: { kind: Deployment, labelSelector: plumbline/sidecar=true }
  # Of two --port flags, both servers take the last.
  - patch: |
      - { op: add, path: /spec/template/spec/containers/0/args/-, value: --port=8001 }
    target: { kind: Deployment, labelSelector: plumbline/sidecar=true }

# A patch would need the engine's name, or else overwrite its postStart hook.
resources:
  - engine-hook.yaml
replacements:
  - source: { kind: Lifecycle, name: plumbline-engine, fieldPath: preStop }
    targets:
      - select: { kind: Deployment, labelSelector: plumbline/sidecar=true }
        fieldPaths: [spec.template.spec.containers.0.lifecycle.preStop]
        options: { create: true }
