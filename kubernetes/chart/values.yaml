# The GPU servers, as HOST:PORT. Required.
servers: []
# Where you pushed the image from `make kubernetes-image`. Required.
image: ""
imagePullSecrets: []

# A secret with a reader's identity, as reader.pem.
readerSecret: outboard-reader
# A secret with a tenant's identity for each namespace that may use GPUs, as NAMESPACE.pem.
tenantsSecret: outboard-tenants
# The start of each lease holder's name. It must differ between Kubernetes clusters that share GPU servers. The
# default comes from the UID of the namespace kube-system, which `helm template` cannot read.
holderPrefix: ""

# Give pods /dev/userfaultfd, on nodes that have it. Without it, managed and mapped memory is slower.
userfaultfd: true
kubeletDirectory: /var/lib/kubelet
cdiDirectory: /var/run/cdi
# The taints of the nodes on which pods may use GPUs.
tolerations: []
