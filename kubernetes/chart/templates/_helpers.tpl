{{/* The controller releases every lease with this prefix that has no claim, so two clusters must not share one. */}}
{{- define "outboard.holderPrefix" -}}
{{- if .Values.holderPrefix -}}
{{ .Values.holderPrefix }}
{{- else -}}
k8s-{{ lookup "v1" "Namespace" "" "kube-system" | dig "metadata" "uid" "" | trunc 8 | required "set holderPrefix, because the namespace kube-system cannot be read" }}
{{- end -}}
{{- end }}

{{/* The start of both components' container. The component's own arguments follow it. */}}
{{- define "outboard.container" -}}
image: {{ required "set image to where you pushed the driver's image" .Values.image | quote }}
resources:
  requests: {cpu: 10m, memory: 32Mi}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  readOnlyRootFilesystem: true
  seccompProfile: {type: RuntimeDefault}
args:
  - {{ join "," .Values.servers | required "set servers to the GPU servers' HOST:PORT" | printf "--servers=%s" | quote }}
  - {{ include "outboard.holderPrefix" . | printf "--holder-prefix=%s" | quote }}
  - --tenant-keys=/etc/outboard/tenants
{{- end }}

{{/* A service account and its cluster role. The role's rules follow it. */}}
{{- define "outboard.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ .name }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ .name }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .name }}}
subjects:
  - {kind: ServiceAccount, name: {{ .name }}, namespace: {{ .namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ .name }}}
{{- end }}
