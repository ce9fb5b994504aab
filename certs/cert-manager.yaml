# An example of your own issuer for tls.mode cert-manager. Without tls.issuerRef, the chart makes one like it.
# Keep rotationPolicy: Never, so that a renewed CA still vouches for the certificate that the replicas serve.
#
#   kubectl apply -n accelgate -f certs/cert-manager.yaml
#   helm upgrade accelgate charts/accelgate -n accelgate --reset-then-reuse-values \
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
