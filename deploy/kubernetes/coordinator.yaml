apiVersion: v1
kind: Service
metadata:
  name: coordinator
spec:
  selector: {app.kubernetes.io/component: coordinator}
  ports:
    - {name: grpc, port: 7460}
    - {name: metrics, port: 7461}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: coordinator
spec:
  serviceName: coordinator
  # Never more than one. Jobs train on while it is replaced.
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/component: coordinator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: finetuned, app.kubernetes.io/component: coordinator}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 660
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: coordinator
          image: finetuned
          command:
            - sh
            - -ec
            - |
              ln -sf /keys/tokens "$FT_HOME/tokens"
              exec ft-server --listen 0.0.0.0:7460 --metrics 0.0.0.0:7461 \
                --tls /keys/server.pem --storage /storage
          ports:
            - {name: grpc, containerPort: 7460}
            - {name: metrics, containerPort: 7461}
          # The kubelet's gRPC probe cannot speak TLS.
          readinessProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 2
          livenessProbe:
            tcpSocket: {port: grpc}
            initialDelaySeconds: 30
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /var/lib/finetuned}
            - {name: storage, mountPath: /storage}
            - {name: keys, mountPath: /keys, readOnly: true}
      volumes:
        - name: storage
          persistentVolumeClaim: {claimName: storage}
        - name: keys
          secret: {secretName: coordinator-keys}
  # The job database needs a block device, not a network file system.
  volumeClaimTemplates:
    - metadata:
        name: home
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 20Gi
