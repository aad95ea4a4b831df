# make               the library and the command, under build; needs only cargo and a C compiler
# make demo          libfabric's fi_pingpong over softefa
# make test          the Rust, C and Open MPI 4 tests, on the system's libfabric
# make test-user     the C tests as a user with no privileges and 1024 descriptors
# make test-network  the C and MPI tests between network namespaces, with and without loss; WIDE=1 runs more
# make test-chaos    the C and MPI tests under chaos and the checker; SEEDS="1 2 3" chooses seeds
# make test-hunt     softefa hunt on examples/bugs, with its reports and files; REPLAYS=100 SEEDS=20 runs more
# make test-conda    the C tests on libfabric 2.6, with Open MPI 5 and MPICH 5; needs micromamba
# make test-verbs    verbs programs, AWS's provider and UCX under `softefa run --verbs`; needs micromamba
# make test-strict   the MPI suites under --strict; needs micromamba
# make test-differential  generated programs on AWS's provider and on ours; PROGRAMS=100000 runs more; needs micromamba
# make test-cluster  instance types, simulated hosts and Mooncake, as a user with no privileges; needs micromamba
# make test-gpu      the stand-in for CUDA, FI_HMEM and NIXL; needs micromamba
# make test-known-differences  that each known difference, and each kindness without --strict, still shows; takes minutes
# make soak           ten minutes of mixed traffic, with flat memory and descriptor counts
# make bench         the tables and the plot of docs/speed.md; TABLES=host chooses; needs micromamba
# make lint          formatting, clippy, header drift, shellcheck, ruff and mypy; needs micromamba
# make clean
#
# packaging/install.mk has install, dist and wheel, and their tests.

# PROFILE=dev builds quickly, with debug assertions.
PROFILE ?= release
BUILD := build
TARGET := $(or $(CARGO_TARGET_DIR),target)/$(PROFILE:dev=debug)
CONDA := $(BUILD)/conda
TESTS := $(BUILD)/tests

CFLAGS ?= -O2
WARNINGS := -Wall -Wextra -Werror
TEST_CFLAGS := -std=c11 -D_GNU_SOURCE $(CFLAGS) $(WARNINGS) -Iinclude -I$(TESTS)

API_TESTS := $(patsubst c-tests/%.c,$(TESTS)/%,$(wildcard c-tests/api/test_*.c))
FABRIC_TESTS := $(patsubst c-tests/%.c,$(TESTS)/%,$(wildcard c-tests/fabric/test_*.c))
COMMAND_TESTS := $(wildcard c-tests/command/test_*)
EXAMPLES := $(patsubst %.c,$(BUILD)/%,$(wildcard examples/*.c))
STRESS_TESTS := $(patsubst c-tests/%.c,$(TESTS)/%,$(wildcard c-tests/stress/test_*.c))
VERBS_PROGRAMS := $(patsubst c-tests/%.c,$(TESTS)/%,$(wildcard c-tests/verbs/*.c))
SANITIZED := $(TESTS)/sanitizers/program $(TESTS)/sanitizers/program-tsan $(TESTS)/sanitizers/program-asan
SANITIZERS := valgrind tsan valgrind-check asan-check
SOAK := $(TESTS)/stress/soak
LINK_TEST := $(TESTS)/network/test_link
BENCHMARKS := $(addprefix $(BUILD)/bench/,transfer bare scale barriers transfer-ucx)
SCRIPTS = $(shell git grep -lE '^(.!/bin/(ba)?sh|. shellcheck shell=)')

PRODUCT := FI_PROVIDER_PATH="$(abspath $(BUILD))/lib/libfabric" \
	SOFTEFA_LIB="$(abspath $(BUILD))/lib/libsoftefa.so" SOFTEFA="$(abspath $(BUILD))/bin/softefa"
RUN_TESTS := $(PRODUCT) BUILD="$(BUILD)" c-tests/run
VALGRIND := valgrind --quiet --error-exitcode=99 --leak-check=full --show-leak-kinds=definite,indirect \
	--errors-for-leak-kinds=definite,indirect --fair-sched=yes

# The C tests as commands for c-tests/run, each with the settings $(1).
c_tests = $(foreach test,$(API_TESTS) $(FABRIC_TESTS),'$(strip $(1) $(test))') \
	$(foreach test,$(FABRIC_TESTS),'$(strip $(1) FI_SOFTEFA_CMA=0 $(test))')
mpi_tests = $(foreach suite,$(1),'c-tests/mpi/run $(suite)')

# Those that move data, and so can be run over a lossy link or under chaos.
TRAFFIC_TESTS := $(addprefix $(TESTS)/fabric/test_,atomic cntr cq direct keys msg multi_recv rma rnr tagged)
between_hosts = $(foreach test,$(2),'$(strip $(1) c-tests/hosts $(test))')
CLEAR := FI_SOFTEFA_KEY=none
SEEDS ?= 1
CHAOS = FI_SOFTEFA_FAULTS=chaos FI_SOFTEFA_SEED=$(seed)

.PHONY: all prepare debug-builds demo bench soak test test-user test-network test-chaos test-hunt test-conda test-verbs test-differential \
	test-known-differences test-strict test-cluster test-gpu test-packages check-header lint clean
.DELETE_ON_ERROR:

# `install` makes a new file, which leaves programs that have the old one mapped unharmed.
all:
	SOFTEFA_PLUGIN_APART=1 cargo build --profile $(PROFILE)
	@mkdir -p $(BUILD)/lib/libfabric $(BUILD)/bin
	install -C "$(TARGET)/libsoftefa.so" $(BUILD)/lib/libsoftefa.so
	install -C "$(TARGET)/softefa" $(BUILD)/bin/softefa
	ln -sf libsoftefa.so $(BUILD)/lib/libsoftefa.so.0
	ln -sf ../libsoftefa.so $(BUILD)/lib/libfabric/libsoftefa-fi.so

demo: all
	@scripts/need-packages libfabric-bin
	@$(BUILD)/bin/softefa demo

test: all check-header $(API_TESTS) $(FABRIC_TESTS) $(STRESS_TESTS) $(EXAMPLES) $(TESTS)/mpi/counters \
		$(TESTS)/mpi/checked-ompi4 $(SANITIZED)
	cargo test
	@$(RUN_TESTS) scripts/check-fi-info $(call c_tests) $(STRESS_TESTS) $(COMMAND_TESTS) \
		$(foreach test,$(API_TESTS),'$(VALGRIND) $(test)') \
		$(foreach tool,$(SANITIZERS),'c-tests/sanitizers/run $(tool)') \
		$(foreach example,$(EXAMPLES),'c-tests/example $(example)') \
		$(call mpi_tests,ompi4-mtl ompi4-btl ompi4-run hpcc netpipe)

# Every link runs the programs that move data. One runs all, and with WIDE=1 so does each of the others.
# test_huge then moves 4 GiB under loss, which on a slow machine needs a longer TEST_CASE_TIMEOUT.
LINK_TESTS := $(if $(WIDE),$(filter-out %_dgram,$(FABRIC_TESTS)),$(TRAFFIC_TESTS))
CALM_LINK_TESTS := $(LINK_TESTS) $(TESTS)/fabric/test_dgram
test-network: all $(FABRIC_TESTS) $(STRESS_TESTS) $(LINK_TEST) $(TESTS)/mpi/checked-ompi4 $(SANITIZED)
	@$(RUN_TESTS) $(call between_hosts,,$(LINK_TEST) c-tests/network/test_jobs $(FABRIC_TESTS) $(STRESS_TESTS)) \
		$(foreach tool,$(SANITIZERS),'FI_SOFTEFA_KEY= c-tests/hosts c-tests/sanitizers/run $(tool)') \
		$(foreach tool,valgrind tsan,'$(CLEAR) c-tests/hosts c-tests/sanitizers/run $(tool)') \
		$(call between_hosts,$(CLEAR),$(CALM_LINK_TESTS)) $(call between_hosts,MTU=1500,$(CALM_LINK_TESTS)) \
		$(call between_hosts,MTU=1500 $(CLEAR),$(CALM_LINK_TESTS)) \
		$(foreach loss,1 10,$(foreach mtu,9001 1500, \
			$(call between_hosts,LOSS=$(loss) MTU=$(mtu),$(LINK_TESTS)) \
			$(call between_hosts,LOSS=$(loss) MTU=$(mtu) $(CLEAR),$(LINK_TESTS))))

# The C tests break the checker's rules on purpose, so it only watches MPI.
test-chaos: all $(TRAFFIC_TESTS) $(TESTS)/mpi/counters $(TESTS)/mpi/checked-ompi4
	@$(RUN_TESTS) $(foreach seed,$(SEEDS),$(foreach test,$(TRAFFIC_TESTS),'$(CHAOS) $(test)') \
		$(call between_hosts,$(CHAOS),$(TRAFFIC_TESTS)) \
		$(foreach suite,ompi4-mtl ompi4-btl hpcc,'$(CHAOS) FI_SOFTEFA_CHECK=abort c-tests/mpi/run $(suite)'))

BUGS := $(basename $(notdir $(wildcard examples/bugs/*.c)))
test-hunt: all $(foreach bug,$(BUGS),$(addprefix $(BUILD)/examples/bugs/,$(bug) $(bug)-fixed)) $(TESTS)/hunt/prey
	@scripts/need-packages libxml2-utils
	@$(if $(REPLAYS)$(SEEDS:1=),TEST_TIMEOUT=1800 TEST_CASE_TIMEOUT=1800) $(RUN_TESTS) $(foreach name,$(shell sed -n 's/^case_\([a-z_]*\).*/\1/p' c-tests/hunt/test_reports),'c-tests/hunt/test_reports $(name)') \
		$(foreach bug,$(BUGS),'c-tests/hunt/test_examples $(bug)')

test-user: all $(API_TESTS) $(FABRIC_TESTS) $(STRESS_TESTS)
	@$(RUN_TESTS) $(foreach test,$(API_TESTS) $(FABRIC_TESTS) $(STRESS_TESTS),'c-tests/as-user $(test)')

soak: all $(SOAK)
	$(PRODUCT) $(SOAK) 600

bench: all $(BENCHMARKS) $(CONDA)/mpich/.ready $(CONDA)/ompi5/.ready
	@scripts/need-packages gnuplot-nox
	@$(PRODUCT) BUILD="$(BUILD)" bench/run $(TABLES)

NEW_LIBFABRIC := LD_LIBRARY_PATH=$(CONDA)/mpich/lib

test-conda: all $(API_TESTS) $(FABRIC_TESTS) $(addprefix $(TESTS)/mpi/,counters checked-ompi5 checked-mpich) \
		$(CONDA)/impi/.ready
	@$(RUN_TESTS) '$(NEW_LIBFABRIC) scripts/check-fi-info 2.6' $(call c_tests,$(NEW_LIBFABRIC)) \
		$(call mpi_tests,ompi5-mtl ompi5-btl ompi5-run mpich mpich-run impi)

verbs_tests = $(foreach suite,$(2),'$(strip $(1) c-tests/as-user c-tests/verbs/run $(suite))')
# Those that move data, with the settings $(1).
verbs_traffic = $(call verbs_tests,$(1),perftest pyverbs test_traffic test_rings) \
	$(foreach suite,ompi4-verbs ompi5-verbs ompi5-rings ompi5-ucx mpich-verbs,'$(strip $(1) c-tests/mpi/run $(suite))') \
	'$(strip $(1) c-tests/hosts c-tests/network/test_jobs verbs verbs_under_mpi)'

test-verbs: all $(VERBS_PROGRAMS) $(addprefix $(TESTS)/mpi/,counters checked-ompi4 checked-ompi5 checked-mpich)
	@scripts/need-packages ibverbs-utils perftest python3-pyverbs
	VERBS_HEADERS=$(CONDA)/ompi5/include cargo test --lib verbs::abi
	@$(RUN_TESTS) $(call verbs_tests,,symbols devinfo tools test_objects test_check) $(call verbs_traffic) \
		$(foreach seed,$(SEEDS),$(call verbs_traffic,$(CHAOS)))

STRICT := FI_SOFTEFA_STRICT=1
test-strict: all $(addprefix $(TESTS)/mpi/,counters checked-ompi4 checked-ompi5 checked-mpich) $(CONDA)/impi/.ready
	@$(RUN_TESTS) $(foreach suite,ompi4-mtl ompi4-btl hpcc netpipe ompi5-mtl ompi5-btl mpich impi,'$(STRICT) c-tests/mpi/run $(suite)')

# PROGRAMS=100000 is the long run.
PROGRAMS ?= 1000
test-differential: all $(TESTS)/differential $(CONDA)/ompi5/.ready
	@$(RUN_TESTS) $(foreach first,$(shell seq 0 500 $$(($(PROGRAMS) - 1))),'c-tests/differential/run strict $(first) 500') \
		'c-tests/differential/run accepts 0 $(shell echo $$(($(PROGRAMS) / 5)))'

test-known-differences: all $(TESTS)/differential $(CONDA)/ompi5/.ready
	@TEST_TIMEOUT=3600 $(RUN_TESTS) 'c-tests/differential/run kinder' 'c-tests/differential/run known 0 50000'

test-cluster: all $(addprefix $(TESTS)/mpi/,checked-ompi4 checked-ompi5 checked-mpich) $(CONDA)/mpich-5.0.1/.ready $(CONDA)/python/.ready
	@scripts/need-packages hwloc-nox
	@$(RUN_TESTS) $(wildcard c-tests/cluster/test_*)

# NVIDIA's headers, for one major version.
cuda_headers = $(addprefix $(CONDA)/python/cuda$(1)/nvidia/,$(if $(filter 12,$(1)),cuda_runtime cuda_nvcc,cu13))
cuda_path = $(subst $() ,:,$(addsuffix /include,$(call cuda_headers,$(1))))
CUDA_TESTS := $(addprefix $(TESTS)/gpu/test_cuda-,12 13 static)
GPU_BUGS := $(foreach bug,$(wildcard examples/bugs/gpu/*.c),$(BUILD)/$(bug:.c=) $(BUILD)/$(bug:.c=-fixed))
DEVICE_TESTS := $(addprefix $(TESTS)/fabric/test_,msg multi_recv rma tagged)
ON_DEVICE := TEST_MEMORY=device $(NEW_LIBFABRIC) $(BUILD)/bin/softefa run --gpus 1
test-gpu: all $(CUDA_TESTS) $(TESTS)/gpu/test_hmem $(TESTS)/gpu/verbs $(DEVICE_TESTS) $(GPU_BUGS) $(CONDA)/mpich/.ready
	$(foreach major,12 13,CUDA_HEADERS=$(call cuda_path,$(major)) cargo test --lib cuda::abi -- --ignored &&) true
	@$(RUN_TESTS) c-tests/gpu/test_programs $(foreach test,$(CUDA_TESTS),'$(BUILD)/bin/softefa run --instance p5en $(test)') \
		'$(ON_DEVICE) $(TESTS)/gpu/test_hmem' '$(ON_DEVICE) --verbs $(TESTS)/gpu/verbs' \
		$(foreach test,$(DEVICE_TESTS),'$(ON_DEVICE) $(test)' 'FI_SOFTEFA_CMA=0 $(ON_DEVICE) $(test)' \
			'$(ON_DEVICE) c-tests/hosts $(test)') '$(ON_DEVICE) --faults chaos --seed 1 $(TESTS)/fabric/test_rma'

# The slow steps of all the above, which `make -j` can overlap.
prepare: all debug-builds $(API_TESTS) $(FABRIC_TESTS) $(STRESS_TESTS) $(CONDA)/mpich-5.0.1/.ready

debug-builds:
	cargo clippy --all-targets -- -D warnings
	cargo test --no-run

test-packages:
	@scripts/need-packages g++ libfabric-dev libfabric-bin libibverbs-dev openmpi-bin libopenmpi-dev hpcc \
		netpipe-openmpi iproute2 nftables libibmad-dev valgrind jq

check-header: all test-packages
	$(CC) -std=c11 -pedantic $(WARNINGS) -fsyntax-only -x c include/softefa.h
	$(CXX) -std=c++11 -pedantic $(WARNINGS) -fsyntax-only -x c++ include/softefa.h

# The build rewrites the header, so a difference afterwards means that the committed one is stale.
lint: all $(SOAK) $(BENCHMARKS) $(CONDA)/python/.ready
	@scripts/need-packages shellcheck
	cargo fmt --check
	cargo clippy --all-targets -- -D warnings
	git diff --exit-code include/
	shellcheck -x $(SCRIPTS)
	$(CONDA)/python/bin/ruff check --no-cache .
	$(CONDA)/python/bin/mypy --strict --cache-dir /dev/null --follow-imports skip --ignore-missing-imports \
		--allow-subclassing-any packaging examples/recipes/*_pair.py

clean:
	cargo clean
	rm -rf $(BUILD)

include/softefa.h: all ;

HARNESS := $(patsubst c-tests/%.c,$(TESTS)/%.o,$(wildcard c-tests/fabric/harness/*.c))

$(HARNESS): $(TESTS)/%.o: c-tests/%.c c-tests/fabric/harness.h c-tests/fabric/harness/internal.h | test-packages
	@mkdir -p $(@D)
	$(CC) $(TEST_CFLAGS) -c $< -o $@

$(FABRIC_TESTS) $(STRESS_TESTS) $(LINK_TEST) $(SOAK) $(TESTS)/sanitizers/program: $(TESTS)/%: c-tests/%.c $(HARNESS) \
		$(wildcard c-tests/fabric/*.h c-tests/stress/*.h) include/softefa.h
	@mkdir -p $(@D)
	$(CC) $(TEST_CFLAGS) $< $(HARNESS) -o $@ -lfabric -lpthread -ldl -lm

$(TESTS)/sanitizers/program-%: c-tests/sanitizers/program.c $(HARNESS)
	@mkdir -p $(@D)
	$(CC) $(TEST_CFLAGS) -fsanitize=$(if $(filter tsan,$*),thread,address) $< c-tests/fabric/harness/*.c -o $@ -lfabric -lpthread -ldl -lm

# Under `run`, the linker finds softefa's CUDA.
with_cuda = CPATH=$(call cuda_path,$(1)) $(BUILD)/bin/softefa run --gpus 1 -- $(CC) $(TEST_CFLAGS)

$(CUDA_TESTS): $(TESTS)/gpu/test_cuda-%: c-tests/gpu/test_cuda.c $(HARNESS) $(CONDA)/python/.ready | all
	@mkdir -p $(@D)
	$(call with_cuda,$(*:static=12)) $< $(HARNESS) -o $@ -lfabric -lcuda $(if $(filter static,$*),-lcudart_static,-l:libcudart.so.$*)

$(TESTS)/gpu/test_hmem: c-tests/gpu/test_hmem.c $(HARNESS) $(CONDA)/python/.ready | all
	@mkdir -p $(@D)
	$(call with_cuda,12) $< $(HARNESS) -o $@ -lfabric -lcuda -lcudart

$(TESTS)/gpu/verbs: c-tests/gpu/verbs.c c-tests/verbs/node.h $(TESTS)/functions.h $(CONDA)/python/.ready | all
	@mkdir -p $(@D)
	$(call with_cuda,12) -isystem $(CONDA)/ompi5/include $< -o $@ -L$(CONDA)/ompi5/lib \
		-Wl,-rpath,"$(abspath $(CONDA))/ompi5/lib" -libverbs -lefa -lcuda -lcudart

$(BUILD)/examples/bugs/gpu/%-fixed: examples/bugs/gpu/%.c $(wildcard examples/bugs/*.h examples/bugs/gpu/*.h) | all
	@mkdir -p $(@D)
	$(call with_cuda,12) -U_GNU_SOURCE -g -DFIXED $< -o $@ -lfabric -lcudart

$(BUILD)/examples/bugs/gpu/%: examples/bugs/gpu/%.c $(wildcard examples/bugs/*.h examples/bugs/gpu/*.h) | all
	@mkdir -p $(@D)
	$(call with_cuda,12) -U_GNU_SOURCE -g $< -o $@ -lfabric -lcudart

$(BUILD)/examples/bugs/%-fixed: examples/bugs/%.c examples/bugs/pair.h | test-packages
	@mkdir -p $(@D)
	$(CC) $(TEST_CFLAGS) -U_GNU_SOURCE -g -DFIXED $< -o $@ -lfabric -lpthread

$(BUILD)/examples/bugs/%: examples/bugs/%.c examples/bugs/pair.h | test-packages
	@mkdir -p $(@D)
	$(CC) $(TEST_CFLAGS) -U_GNU_SOURCE -g $< -o $@ -lfabric -lpthread

$(TESTS)/hunt/prey: c-tests/hunt/prey.c examples/bugs/pair.h | test-packages
	@mkdir -p $(@D)
	$(CC) $(TEST_CFLAGS) -U_GNU_SOURCE -g -O0 $< -o $@ -lfabric

# Every function of the header, for the tests to look up with dlsym.
$(TESTS)/functions.h: include/softefa.h
	@mkdir -p $(@D)
	sed -nE 's/^[a-z].*[ *](efa_[a-z_0-9]+)\(.*/API_FUNCTION(\1)/p' $< >$@

$(EXAMPLES): $(BUILD)/%: %.c include/softefa.h
	@mkdir -p $(@D)
	$(CC) $(TEST_CFLAGS) $< -o $@ -L$(BUILD)/lib -lsoftefa -Wl,-rpath,'$$ORIGIN/../lib'

$(TESTS)/api/test_mad: LDLIBS += -libmad

$(API_TESTS) $(TESTS)/mpi/counters: $(TESTS)/%: c-tests/%.c $(wildcard c-tests/api/*.h) $(TESTS)/functions.h \
		| test-packages
	@mkdir -p $(@D)
	$(CC) $(TEST_CFLAGS) $< -o $@ -lpthread -ldl $(LDLIBS)

# Debian's headers lack the newer calls.
$(VERBS_PROGRAMS): $(TESTS)/%: c-tests/%.c c-tests/verbs/node.h c-tests/api/api.h $(TESTS)/functions.h $(CONDA)/ompi5/.ready
	@mkdir -p $(@D)
	$(CC) $(TEST_CFLAGS) -isystem $(CONDA)/ompi5/include $< -o $@ -L$(CONDA)/ompi5/lib \
		-Wl,-rpath,"$(abspath $(CONDA))/ompi5/lib" -libverbs -lefa -lpthread -ldl

$(TESTS)/differential: $(wildcard c-tests/differential/*.[ch]) | test-packages
	@mkdir -p $(@D)
	$(CC) $(TEST_CFLAGS) $(filter %.c,$^) -o $@ -lfabric

$(TESTS)/mpi/checked-ompi4: c-tests/mpi/checked.c | test-packages
	@mkdir -p $(@D)
	OMPI_CC="$(CC)" mpicc.openmpi $(TEST_CFLAGS) $< -o $@

$(TESTS)/mpi/checked-ompi5 $(TESTS)/mpi/checked-mpich: $(TESTS)/mpi/checked-%: c-tests/mpi/checked.c $(CONDA)/%/.ready
	@mkdir -p $(@D)
	OMPI_CC="$(CC)" MPICH_CC="$(CC)" $(CONDA)/$*/bin/mpicc $(TEST_CFLAGS) $< -o $@ \
		-Wl,-rpath,"$(abspath $(CONDA))/$*/lib"

$(BUILD)/bench/%: bench/%.c bench/group.h | test-packages
	@mkdir -p $(@D)
	$(CC) $(TEST_CFLAGS) $< -o $@ -lfabric -lpthread

$(BUILD)/bench/transfer-ucx: bench/transfer.c bench/group.h bench/ucx.h $(CONDA)/ompi5/.ready | test-packages
	@mkdir -p $(@D)
	$(CC) $(TEST_CFLAGS) -DUCX -isystem $(CONDA)/ompi5/include $< -o $@ -L$(CONDA)/ompi5/lib \
		-Wl,-rpath,"$(abspath $(CONDA))/ompi5/lib" -lfabric -lpthread -lucp -lucs

$(BUILD)/bench/barriers: bench/barriers.c | test-packages
	@mkdir -p $(@D)
	OMPI_CC="$(CC)" mpicc.openmpi $(TEST_CFLAGS) $< -o $@

# Two MPIs cannot share an environment.
$(CONDA)/ompi5/.ready:
	scripts/conda-env $(@D) libfabric=2.6 openmpi=5 ucx
	@touch $@

$(CONDA)/mpich/.ready: | $(CONDA)/ompi5/.ready
	scripts/conda-env $(@D) libfabric=2.6 'mpich>=5.0.2,<6'
	@touch $@

# For a bug that it has.
$(CONDA)/mpich-5.0.1/.ready: | $(CONDA)/python/.ready
	scripts/conda-env $(@D) libfabric=2.6 mpich=5.0.1
	@touch $@

$(CONDA)/impi/.ready: | $(CONDA)/mpich/.ready
	scripts/conda-env $(@D) impi_rt=2021
	@touch $@

PIP := $(CONDA)/python/bin/pip install --quiet --no-deps --root-user-action=ignore
$(CONDA)/python/.ready: | $(CONDA)/impi/.ready
	scripts/conda-env $(@D) libfabric=2.6 python=3.11 pip ruff mypy hatchling uv numpy libnuma libcurl libhwloc
	$(PIP) mooncake-transfer-engine-efa-non-cuda==0.3.13.post1 nixl-cu12==1.5.2
	$(CONDA)/python/bin/pip install --quiet --root-user-action=ignore auditwheel
	$(PIP) --target $(@D)/cuda12 nvidia-cuda-runtime-cu12==12.9.79 nvidia-cuda-nvcc-cu12==12.9.86
	$(PIP) --target $(@D)/cuda13 nvidia-cuda-runtime==13.5.76 nvidia-cuda-crt==13.5.79
	@touch $@

include packaging/install.mk
