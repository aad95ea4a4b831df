# make             the library and the command, under build; needs only cargo and a C compiler
# make demo        libfabric's fi_pingpong over softefa
# make test        the Rust, C and Open MPI 4 tests, on the system's libfabric
# make test-conda  the C tests on libfabric 2.6, with Open MPI 5 and MPICH 5; needs micromamba
# make lint        formatting, clippy, header drift and shellcheck
# make clean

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
SCRIPTS := $(COMMAND_TESTS) $(wildcard c-tests/command/*.sh) .ci/run c-tests/run c-tests/example c-tests/mpi/run c-tests/mpi/fake-ssh $(wildcard scripts/*)

PRODUCT := FI_PROVIDER_PATH="$(abspath $(BUILD))/lib/libfabric" \
	SOFTEFA_LIB="$(abspath $(BUILD))/lib/libsoftefa.so" SOFTEFA="$(abspath $(BUILD))/bin/softefa"
RUN_TESTS := $(PRODUCT) BUILD="$(BUILD)" c-tests/run
VALGRIND := valgrind --quiet --error-exitcode=99 --leak-check=full --show-leak-kinds=definite,indirect \
	--errors-for-leak-kinds=definite,indirect --fair-sched=yes

# The C tests as commands for c-tests/run, each with the settings $(1).
c_tests = $(foreach test,$(API_TESTS) $(FABRIC_TESTS),'$(strip $(1) $(test))') \
	$(foreach test,$(FABRIC_TESTS),'$(strip $(1) FI_SOFTEFA_CMA=0 $(test))')
mpi_tests = $(foreach suite,$(1),'c-tests/mpi/run $(suite)')

.PHONY: all demo test test-conda test-packages check-header lint clean
.DELETE_ON_ERROR:

# `install` makes a new file, which leaves programs that have the old one mapped unharmed.
all:
	cargo build --profile $(PROFILE)
	@mkdir -p $(BUILD)/lib/libfabric $(BUILD)/bin
	install -C "$(TARGET)/libsoftefa.so" $(BUILD)/lib/libsoftefa.so
	install -C "$(TARGET)/softefa" $(BUILD)/bin/softefa
	ln -sf ../libsoftefa.so $(BUILD)/lib/libfabric/libsoftefa-fi.so

demo: all
	@scripts/need-packages libfabric-bin
	@$(BUILD)/bin/softefa demo

test: all check-header $(API_TESTS) $(FABRIC_TESTS) $(EXAMPLES) $(TESTS)/mpi/counters \
		$(TESTS)/mpi/checked-ompi4
	cargo test
	@$(RUN_TESTS) scripts/check-fi-info $(call c_tests) $(COMMAND_TESTS) \
		$(foreach test,$(API_TESTS),'$(VALGRIND) $(test)') \
		$(foreach example,$(EXAMPLES),'c-tests/example $(example)') \
		$(call mpi_tests,ompi4-mtl ompi4-btl ompi4-run hpcc netpipe)

NEW_LIBFABRIC := LD_LIBRARY_PATH=$(CONDA)/mpich/lib

test-conda: all $(API_TESTS) $(FABRIC_TESTS) $(addprefix $(TESTS)/mpi/,counters checked-ompi5 checked-mpich)
	@$(RUN_TESTS) '$(NEW_LIBFABRIC) scripts/check-fi-info 2.6' $(call c_tests,$(NEW_LIBFABRIC)) \
		$(call mpi_tests,ompi5-mtl ompi5-btl ompi5-run mpich mpich-run)

test-packages:
	@scripts/need-packages g++ libfabric-dev libfabric-bin openmpi-bin libopenmpi-dev hpcc \
		netpipe-openmpi iproute2 nftables libibmad-dev valgrind jq

check-header: all test-packages
	$(CC) -std=c11 -pedantic $(WARNINGS) -fsyntax-only -x c include/softefa.h
	$(CXX) -std=c++11 -pedantic $(WARNINGS) -fsyntax-only -x c++ include/softefa.h

# The build rewrites the header, so a difference afterwards means that the committed one is stale.
lint: all
	@scripts/need-packages shellcheck
	cargo fmt --check
	cargo clippy --all-targets -- -D warnings
	git diff --exit-code include/
	shellcheck -x $(SCRIPTS)

clean:
	cargo clean
	rm -rf $(BUILD)

include/softefa.h: all ;

$(TESTS)/fabric/harness.o: c-tests/fabric/harness.c c-tests/fabric/harness.h | test-packages
	@mkdir -p $(@D)
	$(CC) $(TEST_CFLAGS) -c $< -o $@

$(FABRIC_TESTS): $(TESTS)/%: c-tests/%.c $(TESTS)/fabric/harness.o
	$(CC) $(TEST_CFLAGS) $^ -o $@ -lfabric -lpthread -ldl -lm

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

$(TESTS)/mpi/checked-ompi4: c-tests/mpi/checked.c | test-packages
	@mkdir -p $(@D)
	OMPI_CC="$(CC)" mpicc.openmpi $(TEST_CFLAGS) $< -o $@

$(TESTS)/mpi/checked-ompi5 $(TESTS)/mpi/checked-mpich: $(TESTS)/mpi/checked-%: c-tests/mpi/checked.c $(CONDA)/%/.ready
	@mkdir -p $(@D)
	OMPI_CC="$(CC)" MPICH_CC="$(CC)" $(CONDA)/$*/bin/mpicc $(TEST_CFLAGS) $< -o $@ \
		-Wl,-rpath,"$(abspath $(CONDA))/$*/lib"

# Two MPIs cannot share an environment.
$(CONDA)/ompi5/.ready:
	scripts/conda-env $(@D) libfabric=2.6 openmpi=5 ucx
	@touch $@

$(CONDA)/mpich/.ready:
	scripts/conda-env $(@D) libfabric=2.6 mpich=5
	@touch $@
