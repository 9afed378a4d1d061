# The demos. Each writes its build output to a log in build/logs.

.PHONY: demo demo-cuda demo-cluster demo-cuda-programs demo-build

DEMO_CUDA_TITLE := Running an unmodified nvcc program through client, link and worker, on the simulated GPU:

demo-cuda:
	@scripts/run-with-log.sh "Building the client and the server, unoptimized" build/logs/demo-cuda.log \
	    $(MAKE) -j2 demo-cuda-programs build/programs/demo
	@echo "$(DEMO_CUDA_TITLE)"
	@target/demo/demo-cuda $(CURDIR)/build/sim $(CURDIR)/build/demo build/programs/demo

# Only what the demo runs, in the profile that compiles fastest. dist/ is left alone, so that it is always optimized.
demo-cuda-programs: build-packages
	$(CARGO) build --profile demo --locked -p outboard-demo -p outboard-cuda -p outboard-sim
	$(call install-driver,target/demo/liboutboard_cuda.so,build/demo)
	$(call install-driver,target/demo/liboutboard_sim.so,build/sim)

demo: demo-build
	@echo "$(DEMO_CUDA_TITLE)"
	@$(WITHOUT_CONFIG) LD_LIBRARY_PATH=$(CURDIR)/build/sim dist/bin/outboard run -- build/programs/demo
	@$(SUDO) $(RELEASE)/demo-cluster </dev/null

demo-cluster: demo-build
	@$(SUDO) $(RELEASE)/demo-cluster </dev/null

demo-build:
	@scripts/run-with-log.sh "Building Outboard and the guest's image" build/logs/demo.log $(MAKE) -j3 lab-inputs
