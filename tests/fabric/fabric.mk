# The modelled fabric, and the link tests on a real kernel in QEMU. docs/development/testing.md describes these targets.

APT_PACKAGES += ibverbs-providers

.PHONY: modelled-fabric test-links-qemu bench-links-qemu

fixtures: modelled-fabric

# In its own directory, so that it can be combined with the real driver or the simulated one.
modelled-fabric: release
	$(call install-stripped,$(RELEASE)/liboutboard_modelled_fabric.so,build/fabric/libibverbs.so.1)

GUEST_SUITES := unit rdma ivshmem
bench-links-qemu: GUEST_SUITES := bench

test-links-qemu bench-links-qemu: dist fixtures $(QEMU) build/lab/busybox build/links/debian/done
	unit_tests=$$($(CARGO) test $(WORKSPACE) --lib --no-run 2>&1 | grep -o '$(RELEASE)/deps/outboard_link-[0-9a-f]*'); \
	$(SUDO) tests/fabric/guest/boot.sh $$unit_tests $(GUEST_SUITES)

build/links/debian/done: | lab-packages
	rm -rf $(@D)
	mkdir -p $(@D)
	tests/lab/bootstrap.sh $(@D) --variant=extract --mode=chrootless --skip=check/chrootless \
	    --include=linux-image-amd64,iproute2,ibverbs-providers,perftest,libstdc++6
	touch $@
