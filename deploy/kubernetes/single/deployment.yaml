apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 1
  # The old pod must let go of the volume first.
  strategy: { type: Recreate }
  selector:
    matchLabels: { app.kubernetes.io/name: gateway }
  template:
    metadata:
      labels: { app.kubernetes.io/name: gateway }
    spec:
      # 5 s of preStop, the grace, 10 s to stop servers and flush, and 5 s to spare.
      terminationGracePeriodSeconds: 50
      automountServiceAccountToken: false
      # The Service would add GATEWAY_PORT and others to the gateway's own variables.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: gateway
          image: gateway
          ports:
            - { name: http, containerPort: 8080 }
          envFrom:
            - secretRef: { name: gateway }
          env:
            - name: GATEWAY_PUBLIC_URL
              value: https://mcp.example.com
            # Narrow this to the addresses of your ingress controller's pods.
            - name: GATEWAY_TRUSTED_PROXIES
              value: '["10.0.0.0/8"]'
            - name: GATEWAY_SHUTDOWN_GRACE_MS
              value: "30000"
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # The listener closes at SIGTERM, so the pod must have left the Service by then.
            preStop:
              exec: { command: [sleep, "5"] }
          # Servers run in this container, and the gateway starts only as many as fit under the limit.
          resources:
            requests: { cpu: 500m, memory: 4Gi }
            limits: { memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            # No subPath, which would keep edits out.
            - { name: config, mountPath: /etc/gateway, readOnly: true }
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: config
          configMap: { name: gateway }
        - name: data
          persistentVolumeClaim: { claimName: gateway }
        - name: tmp
          emptyDir: {}
