# Uploads, checkpoints and results. The file system must support hard links, as NFS, CephFS and
# Lustre do. Name its class with storageClassName.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: storage
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 2Ti
