# Copied into the engine's container, and never sent to the cluster.
apiVersion: plumbline/v1
kind: Lifecycle
metadata:
  name: plumbline-engine
  annotations:
    config.kubernetes.io/local-config: "true"
# Holds back the engine's SIGTERM, which would drop its streams, until they have ended.
preStop:
  httpGet: { path: /drained, port: 9090 }
