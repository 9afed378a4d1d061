# The lab's tests of monitoring, `outboard verify` and other kinds of guest. docs/development/lab.md describes them.

PROMETHEUS_ROOT := build/lab/prometheus
PROMTOOL := $(PROMETHEUS_ROOT)/usr/bin/promtool

.PHONY: test-alerts test-lab-rack test-lab-guests

test-alerts: $(PROMTOOL)
	$(PROMETHEUS_ROOT)/usr/lib64/ld-linux-x86-64.so.2 --library-path $(PROMETHEUS_ROOT)/usr/lib/x86_64-linux-gnu \
	    $< test rules packaging/monitoring/alerts_test.yml

test-lab-rack: lab-inputs test-alerts
	$(LAB_TEST) --test slow -- --ignored rack:: </dev/null

test-lab-guests: lab-inputs $(patsubst %,build/lab/debian-%.qcow2,cloud network-manager bookworm)
	$(LAB_TEST) --test slow -- --ignored guests:: </dev/null

# Unpacked, because installing the package would start a server on every address of this machine.
$(PROMTOOL): | lab-packages
	rm -rf $(PROMETHEUS_ROOT)
	mkdir -p $(PROMETHEUS_ROOT)
	tests/lab/bootstrap.sh $(PROMETHEUS_ROOT) --variant=extract --mode=chrootless --skip=check/chrootless \
	    --include=prometheus,promtool,libc6
