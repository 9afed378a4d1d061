{{- $conditions := dict "gpu" "d.profile == '' && d.whole" "share" "d.profile == ''" "mig" "d.profile != ''" }}
{{- range $name, $condition := $conditions }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: {{ $name }}.outboard.org}
spec:
  selectors:
    - cel:
        expression: device.driver == 'outboard.org' && cel.bind(d, device.attributes['outboard.org'], has(d.uuid) && {{ $condition }})
{{- end }}
