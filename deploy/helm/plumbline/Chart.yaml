apiVersion: v2
name: plumbline
description: vLLM or trtllm-serve, with a sidecar that catches its silent failures
type: application
version: 0.1.0
appVersion: 0.1.0
# Native sidecars are on by default from 1.29.
kubeVersion: ">=1.29.0-0"
