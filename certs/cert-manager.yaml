# A CA for the webhook under cert-manager. With it, a renewed certificate is trusted at once.
# The chart's self-signed default is its own CA, so calls fail from a renewal until the kubelet updates the files.
#
#   kubectl apply -n accelgate -f certs/cert-manager.yaml
#   helm upgrade accelgate charts/accelgate -n accelgate --reuse-values \
#     --set tls.mode=cert-manager --set tls.issuerRef.name=accelgate-root
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: accelgate-bootstrap
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: accelgate-root
spec:
  isCA: true
  commonName: accelgate root
  secretName: accelgate-root
  duration: 87600h
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {name: accelgate-bootstrap}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: accelgate-root
spec:
  ca: {secretName: accelgate-root}
