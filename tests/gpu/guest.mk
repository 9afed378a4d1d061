# The files that tests/gpu/in_guest.py needs on a GPU machine.

.PHONY: carry-guest

carry-guest: build/carry/guest/bundle.tar.xz

build/carry/guest/bundle.tar.xz: tests/gpu/guest/pack.sh build/lab/qemu/run build/lab/busybox
	$< build/lab/qemu build/lab/busybox $@
