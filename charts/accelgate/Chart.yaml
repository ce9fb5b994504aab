apiVersion: v2
name: accelgate
description: An admission webhook that keeps stray pods off GPU and Trainium nodes
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
