apiVersion: apps/v1
kind: Deployment
metadata: {name: outboard-controller}
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: outboard-controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: outboard-controller}
    spec:
      serviceAccountName: outboard-controller
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      securityContext: {runAsNonRoot: true, runAsUser: 65534, runAsGroup: 65534}
      containers:
        - name: controller
          {{- include "outboard.container" . | nindent 10 }}
            - controller
            - --reader-key=/etc/outboard/reader/reader.pem
          volumeMounts:
            - {name: tenants, mountPath: /etc/outboard/tenants, readOnly: true}
            - {name: reader, mountPath: /etc/outboard/reader, readOnly: true}
      volumes:
        - {name: tenants, secret: {secretName: {{ quote .Values.tenantsSecret }}}}
        - {name: reader, secret: {secretName: {{ quote .Values.readerSecret }}}}
