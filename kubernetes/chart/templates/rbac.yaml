{{ include "outboard.account" (dict "name" "outboard-controller" "namespace" .Release.Namespace) }}
rules:
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, create, patch, delete]}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses], resourceNames: [gpu.outboard.org], verbs: [get]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
---
{{ include "outboard.account" (dict "name" "outboard-plugin" "namespace" .Release.Namespace) }}
rules:
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
