# As it is usually installed. It doesn't tolerate the role taint and selects no nodes, which `accelgate scan` reports.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nvidia-device-plugin
spec:
  selector:
    matchLabels: {app: nvidia-device-plugin}
  template:
    metadata:
      labels: {app: nvidia-device-plugin}
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: main
          image: k8s-device-plugin
