apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gateway
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 20Gi }
