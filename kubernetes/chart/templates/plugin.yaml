{{- $pluginDirectory := printf "%s/plugins/outboard.org" .Values.kubeletDirectory | quote }}
{{- $registryDirectory := printf "%s/plugins_registry" .Values.kubeletDirectory | quote }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: outboard-plugin}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: outboard-plugin}
  template:
    metadata:
      labels: {app.kubernetes.io/name: outboard-plugin}
    spec:
      serviceAccountName: outboard-plugin
      priorityClassName: system-node-critical
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      tolerations: {{ toJson .Values.tolerations }}
      containers:
        - name: plugin
          {{- include "outboard.container" . | nindent 10 }}
            - plugin
            - {{ printf "--kubelet-directory=%s" .Values.kubeletDirectory | quote }}
            {{- if not .Values.userfaultfd }}
            - --no-userfaultfd
            {{- end }}
          volumeMounts:
            - {name: tenants, mountPath: /etc/outboard/tenants, readOnly: true}
            - {name: plugin, mountPath: {{ $pluginDirectory }}}
            - {name: registry, mountPath: {{ $registryDirectory }}}
            - {name: cdi, mountPath: /var/run/cdi}
      volumes:
        - {name: tenants, secret: {secretName: {{ quote .Values.tenantsSecret }}}}
        - {name: plugin, hostPath: {path: {{ $pluginDirectory }}, type: DirectoryOrCreate}}
        - {name: registry, hostPath: {path: {{ $registryDirectory }}, type: Directory}}
        - {name: cdi, hostPath: {path: {{ quote .Values.cdiDirectory }}, type: DirectoryOrCreate}}
