# First make the certificate and tokens, then apply:
#
#   ft-server --home deploy/kubernetes/secrets init --host coordinator --host coordinator.finetuned
#   kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: finetuned

resources:
  - namespace.yaml
  - storage.yaml
  - coordinator.yaml
  - workers.yaml
  - network-policy.yaml

images:
  - name: finetuned
    newName: registry.example.com/finetuned
    newTag: 0.1.0

secretGenerator:
  - name: coordinator-keys
    files: [secrets/tls/server.pem, secrets/tokens]
  - name: worker-keys
    files: [secrets/tls/ca.pem, secrets/worker.token]

# A new token then reaches the running coordinator, and restarts nothing.
generatorOptions:
  disableNameSuffixHash: true
