# Packages for ordinary distributions. docs/guides/install.md describes them.

GLIBC := 2.28
PORTABLE := target/x86_64-unknown-linux-gnu/release

CHECK_PACKAGES := iproute2 jq procps
CHECK_PACKAGES_slurm := slurmctld slurmd slurm-client munge
CHECK_PACKAGES_cdi := podman crun
CHECK_PACKAGES_libvirt := libvirt-daemon libvirt-daemon-driver-qemu libvirt-clients qemu-system-x86

.PHONY: archives test-archives test-clone test-install test-schedulers

# Zig links against an old glibc's symbols, whichever this machine has. It rejects the linker flag in .cargo/config.toml.
archives: release $(VENV)/bin/cargo-zigbuild
	RUSTFLAGS= OUTBOARD_GLIBC=$(GLIBC) PATH=$(CURDIR)/$(VENV)/bin:$$PATH \
	    $(CARGO) zigbuild --release --locked --target x86_64-unknown-linux-gnu.$(GLIBC) -p outboard -p outboard-cuda -p initd
	$(call install-product,$(PORTABLE),build/portable)
	packaging/build.sh build/portable $(RELEASE)/outboard-manuals $(GLIBC) build/archives

test-archives: archives fixtures lab-packages
	$(SUDO) unshare --mount --pid --fork packaging/test.sh build/archives $(GLIBC)

# The README's first command, in a clean Debian root that has only this machine's Rust and a clone of the last commit.
test-clone: lab-packages
	$(SUDO) unshare --mount --pid --fork packaging/clone.sh "$$(rustc --print sysroot)" "$${CARGO_HOME:-$$HOME/.cargo}" demo-cuda

test-install: test-archives test-clone

test-schedulers: test-with-slurm test-with-cdi

# The packages are only fetched here. The check installs them in its own namespaces, so no service is left behind.
test-with-%: dist fixtures
	mkdir -p build/debs/partial
	$(SUDO) apt-get update -qq
	$(SUDO) apt-get install -qqy --download-only --no-install-recommends -o Dir::Cache::archives=$(CURDIR)/build/debs \
	    $(CHECK_PACKAGES) $(CHECK_PACKAGES_$*)
	$(SUDO) unshare --mount --pid --net --uts --ipc --fork --kill-child --mount-proc \
	    packaging/checks/$*.sh $(CHECK_PACKAGES) $(CHECK_PACKAGES_$*) </dev/null

$(VENV)/bin/cargo-zigbuild: | $(VENV)/bin/pip
	$(VENV)/bin/pip install -q cargo-zigbuild==0.24.1 ziglang==0.17.1
