# The lease benchmarks, and the tenant tests that need root. docs/development/ describes these targets.

APT_PACKAGES += curl iproute2

.PHONY: bench-leases bench-quotas bench-usage test-sharing-root

# The sandbox and bus policy tests, which must run as root.
test-sharing-root: dist fixtures
	$(LAB_TEST) --test leases --test tenants -- --ignored </dev/null

# The network namespace confines the traffic to the servers of the benchmark.
bench-leases bench-quotas bench-usage: bench-%: dist fixtures
	$(SUDO) unshare --net --mount $(RELEASE)/bench-leases $*
