apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 2
  strategy:
    type: RollingUpdate
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  template:
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: gateway }
      containers:
        - name: gateway
          env:
            # Named one by one, so that a pod does not start without them and make up its own.
            - name: GATEWAY_DATABASE_URL
              valueFrom:
                secretKeyRef: { name: gateway, key: GATEWAY_DATABASE_URL }
            - name: GATEWAY_SECRET_KEY
              valueFrom:
                secretKeyRef: { name: gateway, key: GATEWAY_SECRET_KEY }
            - name: GATEWAY_ADMIN_KEY
              valueFrom:
                secretKeyRef: { name: gateway, key: GATEWAY_ADMIN_KEY }
            - name: POD_IP
              valueFrom:
                fieldRef: { fieldPath: status.podIP }
            # Where the other replicas forward to. An IPv6 address needs brackets.
            - name: GATEWAY_REPLICA_URL
              value: http://$(POD_IP):8080
          volumeMounts:
            - { name: instances, mountPath: /data/instances }
      volumes:
        # Only users' files are shared. The rest of /data is caches, which are faster on the node.
        - name: data
          persistentVolumeClaim: null
          emptyDir: {}
        - name: instances
          persistentVolumeClaim: { claimName: gateway-instances }
