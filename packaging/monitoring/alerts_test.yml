# For `promtool test rules`. In each test the fault starts in the third minute.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{instance="n1", job="outboard"}', values: '1 1 0x20'}
    alert_rule_test:
      - {alertname: OutboardTargetDown, eval_time: 1m, exp_alerts: []}
      - alertname: OutboardTargetDown
        eval_time: 14m
        exp_alerts:
          - exp_labels: {job: outboard, instance: n1, severity: critical}
            exp_annotations: {summary: "n1 does not answer. Run `outboard status`."}
  - interval: 1m
    input_series:
      - {series: 'outboard_node_problems{instance="n1", node="gpu1"}', values: '0 0 2x20'}
    alert_rule_test:
      - {alertname: OutboardNodeDegraded, eval_time: 1m, exp_alerts: []}
      - alertname: OutboardNodeDegraded
        eval_time: 14m
        exp_alerts:
          - exp_labels: {node: gpu1, instance: n1, severity: warning}
            exp_annotations: {summary: "gpu1 reports problems. Run `outboard doctor`."}
  - interval: 1m
    input_series:
      - {series: 'outboard_service_restarts_total{instance="n1", service="vm-agent"}', values: '0 0 1+1x20'}
    alert_rule_test:
      - {alertname: OutboardServiceRestarting, eval_time: 1m, exp_alerts: []}
      - alertname: OutboardServiceRestarting
        eval_time: 14m
        exp_alerts:
          - exp_labels: {service: vm-agent, instance: n1, severity: warning}
            exp_annotations: {summary: "vm-agent on n1 keeps restarting. Read `outboard logs`."}
  - interval: 1m
    input_series:
      - {series: 'outboard_node_memory_available_bytes{instance="n1"}', values: '50 50 2x20'}
      - {series: 'outboard_node_memory_bytes{instance="n1"}', values: '100x22'}
    alert_rule_test:
      - {alertname: OutboardMemoryLow, eval_time: 1m, exp_alerts: []}
      - alertname: OutboardMemoryLow
        eval_time: 14m
        exp_alerts:
          - exp_labels: {instance: n1, severity: warning}
            exp_annotations: {summary: "n1 has less than 3% of its memory available."}
  - interval: 1m
    input_series:
      - {series: 'outboard_node_filesystem_available_bytes{instance="n1", mount="/var"}', values: '50 50 9x20'}
      - {series: 'outboard_node_filesystem_bytes{instance="n1", mount="/var"}', values: '100x22'}
    alert_rule_test:
      - {alertname: OutboardDiskLow, eval_time: 1m, exp_alerts: []}
      - alertname: OutboardDiskLow
        eval_time: 14m
        exp_alerts:
          - exp_labels: {mount: /var, instance: n1, severity: warning}
            exp_annotations: {summary: "/var on n1 is over 90% full. See `outboard vm disks`."}
  - interval: 1m
    input_series:
      - {series: 'outboard_vm_state{instance="n1", vm="trainer", state="waiting"}', values: '_ _ 1x20'}
    alert_rule_test:
      - {alertname: OutboardVmWaiting, eval_time: 1m, exp_alerts: []}
      - alertname: OutboardVmWaiting
        eval_time: 14m
        exp_alerts:
          - exp_labels: {vm: trainer, state: waiting, instance: n1, severity: warning}
            exp_annotations: {summary: "The VM trainer cannot start. `outboard vm list` shows why."}
  - interval: 1m
    input_series:
      - {series: 'outboard_gpu_open{instance="n1", gpu="GPU-1"}', values: '1 1 0x20'}
    alert_rule_test:
      - {alertname: OutboardGpuUnavailable, eval_time: 1m, exp_alerts: []}
      - alertname: OutboardGpuUnavailable
        eval_time: 14m
        exp_alerts:
          - exp_labels: {gpu: GPU-1, instance: n1, severity: warning}
            exp_annotations: {summary: "GPU-1 is drained or faulty. `outboard gpu list` shows why."}
  - interval: 1m
    input_series:
      - {series: 'outboard_gpu_thermal_throttled{instance="n1", gpu="GPU-1"}', values: '0 0 1x20'}
    alert_rule_test:
      - {alertname: OutboardGpuOverheating, eval_time: 1m, exp_alerts: []}
      - alertname: OutboardGpuOverheating
        eval_time: 14m
        exp_alerts:
          - exp_labels: {gpu: GPU-1, instance: n1, severity: warning}
            exp_annotations: {summary: "Heat or a hardware slowdown lowers the clocks of GPU-1. Check its cooling and power."}
  - interval: 1m
    input_series:
      - {series: 'outboard_gpu_ecc_uncorrected_errors_total{instance="n1", gpu="GPU-1"}', values: '0 0 1x20'}
    alert_rule_test:
      - {alertname: OutboardGpuMemoryErrors, eval_time: 1m, exp_alerts: []}
      - alertname: OutboardGpuMemoryErrors
        eval_time: 14m
        exp_alerts:
          - exp_labels: {gpu: GPU-1, instance: n1, severity: critical}
            exp_annotations: {summary: "GPU-1 has uncorrected memory errors. Drain it, and reboot its node."}
  - interval: 1m
    input_series:
      - {series: 'outboard_gpu_xid_errors_total{instance="n1", gpu="GPU-1"}', values: '0 1 2x20'}
      - {series: 'outboard_gpu_last_xid{instance="n1", gpu="GPU-1"}', values: '0 31 79x20'}
    alert_rule_test:
      - {alertname: OutboardGpuXid, eval_time: 1m, exp_alerts: []}
      - alertname: OutboardGpuXid
        eval_time: 14m
        exp_alerts:
          - exp_labels: {gpu: GPU-1, instance: n1, severity: warning}
            exp_annotations: {summary: "GPU-1 reported an Xid that programs do not cause. Read the NVRM lines in `outboard logs`."}
  - interval: 1m
    input_series:
      - {series: 'outboard_rdma_port_active{instance="n1", device="mlx5_0"}', values: '1 1 0x20'}
      - {series: 'outboard_rdma_port_active{instance="n1", device="mlx5_1"}', values: '0x22'}
    alert_rule_test:
      - {alertname: OutboardRdmaPortDown, eval_time: 1m, exp_alerts: []}
      - alertname: OutboardRdmaPortDown
        eval_time: 14m
        exp_alerts:
          - exp_labels: {device: mlx5_0, instance: n1, severity: critical}
            exp_annotations: {summary: "mlx5_0 on n1 is no longer active. Check its cable and the subnet manager."}
  - interval: 1m
    input_series:
      - {series: 'outboard_rdma_port_errors_total{instance="n1", device="mlx5_0", counter="symbol_error"}', values: '0 0 100+100x20'}
    alert_rule_test:
      - {alertname: OutboardRdmaErrors, eval_time: 1m, exp_alerts: []}
      - alertname: OutboardRdmaErrors
        eval_time: 14m
        exp_alerts:
          - exp_labels: {device: mlx5_0, counter: symbol_error, instance: n1, severity: warning}
            exp_annotations: {summary: "symbol_error keeps rising on mlx5_0 of n1. Check its cable and flow control."}
