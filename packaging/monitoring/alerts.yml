# Prometheus alert rules for an Outboard cluster. They assume that the scrape job is named `outboard`.
groups:
  - name: outboard
    rules:
      - alert: OutboardTargetDown
        expr: up{job="outboard"} == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Run `outboard status`."
      - alert: OutboardNodeDegraded
        expr: outboard_node_problems > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} reports problems. Run `outboard doctor`."
      - alert: OutboardServiceRestarting
        expr: increase(outboard_service_restarts_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} on {{ $labels.instance }} keeps restarting. Read `outboard logs`."
      - alert: OutboardMemoryLow
        expr: outboard_node_memory_available_bytes / outboard_node_memory_bytes < 0.03
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has less than 3% of its memory available."
      - alert: OutboardDiskLow
        expr: outboard_node_filesystem_available_bytes / outboard_node_filesystem_bytes < 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.mount }} on {{ $labels.instance }} is over 90% full. See `outboard vm disks`."
      - alert: OutboardVmWaiting
        expr: outboard_vm_state{state="waiting"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The VM {{ $labels.vm }} cannot start. `outboard vm list` shows why."
      - alert: OutboardGpuUnavailable
        expr: outboard_gpu_open == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gpu }} is drained or faulty. `outboard gpu list` shows why."
      - alert: OutboardGpuOverheating
        expr: outboard_gpu_thermal_throttled == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Heat or a hardware slowdown lowers the clocks of {{ $labels.gpu }}. Check its cooling and power."
      - alert: OutboardGpuMemoryErrors
        expr: increase(outboard_gpu_ecc_uncorrected_errors_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.gpu }} has uncorrected memory errors. Drain it, and reboot its node."
      - alert: OutboardGpuXid
        expr: increase(outboard_gpu_xid_errors_total[15m]) > 0 unless outboard_gpu_last_xid == 13 unless outboard_gpu_last_xid == 31 unless outboard_gpu_last_xid == 43 unless outboard_gpu_last_xid == 45
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gpu }} reported an Xid that programs do not cause. Read the NVRM lines in `outboard logs`."
      - alert: OutboardRdmaPortDown
        expr: outboard_rdma_port_active == 0 and max_over_time(outboard_rdma_port_active[1d]) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} is no longer active. Check its cable and the subnet manager."
      - alert: OutboardRdmaErrors
        expr: rate(outboard_rdma_port_errors_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.counter }} keeps rising on {{ $labels.device }} of {{ $labels.instance }}. Check its cable and flow control."
