# Real images in QEMU. docs/development/lab.md describes these targets.

LAB_PACKAGES := dbus debian-archive-keyring dnsmasq-base e2fsprogs fdisk iproute2 libglib2.0-bin mmdebstrap mtools openssl \
    qemu-utils swtpm systemd xz-utils
QEMU := build/lab/qemu/run

# The lab creates network namespaces, bridges and tap devices, which needs root.
LAB_TEST := $(if $(SUDO),CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER='$(SUDO) -E') $(CARGO_TEST)

# The release that `test-lab-release` upgrades from.
PREVIOUS_COMMIT := b4f0e6c
PREVIOUS_RELEASE := build/lab/previous-release

.PHONY: lab-packages lab-inputs test-lab test-lab-slow test-lab-vms test-lab-operations test-lab-upgrades test-lab-release test-lab-nvidia \
    bench-lab carry-root

# Separate from the other packages, so that `make demo-cuda` installs none of them.
lab-packages:
	@scripts/install-packages.sh $(LAB_PACKAGES)

lab-inputs: dist simulator build/programs/demo lab-packages $(QEMU) build/lab/debian.qcow2 build/lab/counter.img

# An emulated guest uses a whole core except while it waits for a timeout, so three tests keep two cores busy.
test-lab: lab-inputs
	$(LAB_TEST) --test lab -- --test-threads=3 </dev/null

test-lab-slow: lab-inputs
	$(LAB_TEST) --test slow -- --test-threads=3 </dev/null

test-lab-vms: lab-inputs
	$(LAB_TEST) --test vms -- --test-threads=2 </dev/null

test-lab-operations: lab-inputs
	$(LAB_TEST) --test operations -- --test-threads=2 --nocapture </dev/null

test-lab-upgrades: lab-inputs build/programs/hold
	$(LAB_TEST) --test upgrades -- --test-threads=2 --nocapture </dev/null

test-lab-release: lab-inputs build/programs/hold $(PREVIOUS_RELEASE)/dist/bin/outboard
	$(LAB_TEST) --test previous_release -- --test-threads=1 --nocapture </dev/null

test-lab-nvidia: lab-inputs
	$(LAB_TEST) --test nvidia -- --nocapture </dev/null

bench-lab: lab-inputs
	$(SUDO) $(RELEASE)/bench-lab </dev/null

carry-root: build/carry/root.tar.gz

build/carry/root.tar.gz: lab-packages dist
	rm -rf build/lab/carry
	dist/bin/outboard init build/lab/carry
	dist/bin/image-build unpack --config build/lab/carry/cluster.toml --cache build/lab/cache --out build/lab/carry/root
	mkdir -p $(@D)
	tar -czf $@ --exclude=./usr/lib/modules --exclude=./usr/lib/firmware -C build/lab/carry/root/* .

# With APT_PACKAGES empty, that release's Makefile never runs apt-get.
$(PREVIOUS_RELEASE)/dist/bin/outboard: | build-packages
	mkdir -p $(PREVIOUS_RELEASE)
	git archive $(PREVIOUS_COMMIT) | tar -xC $(PREVIOUS_RELEASE)
	$(MAKE) -C $(PREVIOUS_RELEASE) dist APT_PACKAGES=

# Debian 13's QEMU and firmware, unpacked with their own libraries. The SR-IOV adapter needs QEMU 8, which Debian 12 and
# Ubuntu 22.04 lack, and installing their QEMU can conflict with a backported qemu-utils.
$(QEMU): tests/lab/qemu.sh | lab-packages
	rm -rf $(@D)
	mkdir -p $(@D)
	tests/lab/bootstrap.sh $(@D) --variant=extract --mode=chrootless --skip=check/chrootless --include=qemu-system-x86,ovmf
	install $< $@

# Unpacked, not installed, since it would replace the busybox in this machine's initramfs.
build/lab/busybox: | lab-packages
	rm -rf $@.unpacked
	mkdir -p $@.unpacked
	tests/lab/bootstrap.sh $@.unpacked --variant=extract --mode=chrootless --skip=check/chrootless --include=busybox-static
	cp $@.unpacked/usr/bin/busybox $@
	rm -r $@.unpacked

build/lab/debian.qcow2: tests/lab/guests/debian.sh build/lab/busybox | lab-packages
	$(SUDO) $< $@ build/lab/busybox

build/lab/debian-%.qcow2: tests/lab/guests/debian.sh build/lab/busybox | lab-packages
	$(SUDO) $< $@ build/lab/busybox $*

build/lab/counter.img: tests/lab/guests/counter.s | build-packages
	mkdir -p $(@D)
	$(AS) --32 -o $@.o $<
	$(LD) -m elf_i386 -Ttext=0x7c00 -e 0x7c00 --oformat=binary -o $@ $@.o
	truncate -s 1M $@
