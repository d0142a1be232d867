# NCCL and Gloo authenticate nobody, so only workers may reach workers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: workers
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: worker}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: worker}
---
# Both ports need TLS and a token.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: coordinator
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: coordinator}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: grpc}, {port: metrics}]
