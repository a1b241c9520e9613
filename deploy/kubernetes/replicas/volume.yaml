# Name a storage class that offers ReadWriteMany, and that uid 10001 can write.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gateway-instances
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 20Gi }
