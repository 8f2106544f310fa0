apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    metadata:
      labels:
        plumbline/sidecar: "true"
    spec:
      # The shutdown in plumbline.toml, and 30 s for the engine to exit.
      terminationGracePeriodSeconds: 335
      initContainers:
        - name: plumbline
          image: plumbline
          restartPolicy: Always
          args: [serve, --config=/etc/plumbline/plumbline.toml]
          env:
            - { name: HF_HOME, value: /models }
            - { name: PLUMBLINE_LOG_FORMAT, value: json }
          ports:
            - { name: plumbline-admin, containerPort: 9090 }
          # The engine starts only once this passes, so it must not depend on the engine.
          startupProbe:
            httpGet: { path: /healthz, port: 9090 }
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: { path: /readyz, port: 9090 }
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: { path: /healthz, port: 9090 }
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # The kubelet would signal a sidecar only after the engine has gone.
            preStop:
              exec:
                command: [sh, -c, grep -qx plumbline /proc/1/comm && kill -TERM 1]
          resources:
            requests: { cpu: 250m, memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: plumbline-config, mountPath: /etc/plumbline, readOnly: true }
            - { name: plumbline-state, mountPath: /var/lib/plumbline }
            - { name: plumbline-models, mountPath: /models }
      volumes:
        - { name: plumbline-config, configMap: { name: plumbline } }
        - { name: plumbline-state, emptyDir: {} }
        - { name: plumbline-models, emptyDir: {} }
