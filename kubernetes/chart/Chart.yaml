apiVersion: v2
name: outboard
description: Gives pods the GPUs of an Outboard cluster, through Dynamic Resource Allocation
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.34.0-0"
