# The Kubernetes driver, its image and its tests. docs/guides/kubernetes.md describes them.

KUBERNETES := build/kubernetes
# The number of pods in the fault test, and its seed.
PODS ?= 200
SEED ?= 1

.PHONY: kubernetes-driver kubernetes-image kubernetes-packages test-kubernetes

# $(call build-driver-image,CLIENT_DIRECTORY,OUTPUT)
define build-driver-image
rm -rf $(2).root
$(call install-stripped,$(RELEASE)/outboard-dra,$(2).root/usr/bin/outboard-dra)
mkdir -p $(2).root/usr/lib && cp -a $(1) $(2).root/usr/lib/outboard
kubernetes/build-image.sh $(2) localhost/outboard-dra:0.1.0 $(2).root outboard-dra
endef

kubernetes-driver: build-packages
	$(CARGO) build $(WORKSPACE) --all-features --bin outboard-dra

# Pods get the portable client, which works with the glibc of any current image.
kubernetes-image: kubernetes-driver archives kubernetes-packages
	$(call build-driver-image,build/portable/lib,$(KUBERNETES)/outboard-dra.tar)

kubernetes-packages:
	@scripts/install-packages.sh iproute2 jq openssl

test-kubernetes: kubernetes-driver dist fixtures kubernetes-packages $(KUBERNETES)/conda/bin/kubelet \
    $(KUBERNETES)/debian/usr/bin/containerd
	$(CARGO_TEST) --all-features --bin outboard-dra </dev/null
	$(call build-driver-image,dist/lib,$(KUBERNETES)/test-driver.tar)
	rm -rf $(KUBERNETES)/test-pod.tar.root
	install -D -t $(KUBERNETES)/test-pod.tar.root/usr/bin build/programs/{demo,hold} /bin/{sh,sleep}
	kubernetes/build-image.sh $(KUBERNETES)/test-pod.tar localhost/pod:0.1.0 $(KUBERNETES)/test-pod.tar.root sleep infinity
	$(SUDO) kubernetes/tests/isolate.sh kubernetes/tests/start-cluster.sh python3 kubernetes/tests/check_pods.py $(PODS) $(SEED) </dev/null

# Debian has no Kubernetes servers.
$(KUBERNETES)/conda/bin/kubelet:
	@command -v micromamba >/dev/null || { echo "install micromamba, which fetches Kubernetes from conda-forge"; exit 1; }
	micromamba create -qy -p $(CURDIR)/$(KUBERNETES)/conda --override-channels -c conda-forge \
	    kubernetes-{server,node,client}=1.34 kubernetes-helm runc

# CDI needs containerd 1.7, and the API server's watch cache needs etcd 3.5. Debian 12 has neither.
$(KUBERNETES)/debian/usr/bin/containerd: | lab-packages
	rm -rf $(KUBERNETES)/debian
	mkdir -p $(KUBERNETES)/debian
	tests/lab/bootstrap.sh $(KUBERNETES)/debian --variant=extract --mode=chrootless --skip=check/chrootless \
	    --include=containerd,containernetworking-plugins,etcd-server
