# Gives each worker a name that resolves, which ranks on different workers need to meet.
apiVersion: v1
kind: Service
metadata:
  name: workers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/component: worker}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: worker
spec:
  serviceName: workers
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: finetuned, app.kubernetes.io/component: worker}
    spec:
      automountServiceAccountToken: false
      # Longer than ft-worker's --stop-timeout, so that an evicted job can checkpoint.
      terminationGracePeriodSeconds: 660
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        # It has no probe: it listens on nothing, and the coordinator's lease watches it.
        - name: worker
          image: finetuned
          command:
            - ft-worker
            - --server=coordinator:7460
            - --token-file=/keys/worker.token
            - --ca-file=/keys/ca.pem
          resources:
            requests: {cpu: "32", memory: 256Gi}
            # A whole machine, so that a job's ranks can use its NVLink.
            limits: {nvidia.com/gpu: "8"}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: storage, mountPath: /storage}
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: storage
          persistentVolumeClaim: {claimName: storage}
        - name: keys
          secret: {secretName: worker-keys}
        - name: shared-memory
          emptyDir: {medium: Memory}
