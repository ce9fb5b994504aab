# This pod fills the CPU node.
apiVersion: v1
kind: Pod
metadata:
  name: batch
spec:
  containers:
    - name: main
      image: app
      resources:
        requests: {cpu: 15}
---
# So the fence leaves this service's only pod no room.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  selector:
    matchLabels: {app: shop}
  template:
    metadata:
      labels: {app: shop}
    spec:
      containers:
        - name: main
          image: app
          resources:
            requests: {cpu: 2}
