# make install       into PREFIX, below DESTDIR if that is set
# make uninstall     with the same variables
# make dist          a wheel, a tarball and a .deb, under build/dist; the wheel needs micromamba
# make wheel         the wheel alone; ARCH=aarch64 or x86_64 builds for another processor
# make test-install  tries these and the recipes, without changing the system
# make test-from-git  tries pip install and cargo install of a Git URL; takes minutes
# make test-arm      the C tests on the wheel for aarch64, under qemu-user; takes minutes

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
DIST ?= $(BUILD)/dist
ARCH ?= $(shell uname -m)
TOOLCHAIN := $(CONDA)/build-$(ARCH)
VERSION := $(shell sed -n '0,/^version/s/^version = "\(.*\)"/\1/p' Cargo.toml)

INSTALL_FILES = BUILD="$(BUILD)" VERSION="$(VERSION)" DESTDIR="$(DESTDIR)" PREFIX="$(PREFIX)" \
	LIBDIR="$(LIBDIR)" PROVIDERDIR="$(PROVIDERDIR)" CC="$(CC)" packaging/files

.PHONY: install uninstall dist wheel test-install test-from-git test-arm

# Under sudo there is often no cargo, and a build would leave root's files in the checkout.
install: $(if $(SUDO_USER),,all)
	@$(INSTALL_FILES) install

uninstall:
	@$(INSTALL_FILES) uninstall

dist: all
	@scripts/need-packages dpkg-dev
	@BUILD="$(BUILD)" VERSION="$(VERSION)" packaging/dist "$(DIST)"
	@if command -v micromamba >/dev/null; then $(MAKE) wheel; else echo "There is no micromamba here, so no wheel was made."; fi

wheel: $(TOOLCHAIN)/.ready $(CONDA)/python/.ready
	packaging/portable $(TOOLCHAIN) $(ARCH) $(CONDA)/python/bin/hatchling build --target wheel --directory "$(DIST)"

$(TOOLCHAIN)/.ready: | $(CONDA)/python/.ready
	scripts/conda-env $(@D) rust=1.94 rust-std-$(ARCH)-unknown-linux-gnu $(subst x86_64,64,gcc_impl_linux-$(ARCH) sysroot_linux-$(ARCH)=2.28)
	@touch $@

# One job, which leaves cargo the network that it needs to reach its registry.
test-install: all test-packages $(TOOLCHAIN)/.ready
	@scripts/need-packages dpkg-dev git groff-base pkgconf
	@PROFILE=$(PROFILE) TEST_JOBS=1 TEST_TIMEOUT=$${TEST_TIMEOUT:-600} $(RUN_TESTS) c-tests/install/run

test-from-git: all $(CONDA)/python/.ready
	@PROFILE=$(PROFILE) TEST_JOBS=1 TEST_TIMEOUT=$${TEST_TIMEOUT:-1200} $(RUN_TESTS) 'c-tests/install/run --from-git'

test-arm:
	@scripts/need-packages python3
	$(MAKE) wheel ARCH=aarch64 $(CONDA)/qemu/.ready
	@BUILD="$(BUILD)" QEMU=$(CONDA)/qemu/bin/qemu-execve-aarch64 c-tests/arm "$(DIST)"/*$(VERSION)*aarch64.whl $(CONDA)/build-aarch64 $(patsubst $(TESTS)/%,%,$(API_TESTS) $(FABRIC_TESTS))

# Debian 12's lacks a call that `hunt` needs.
$(CONDA)/qemu/.ready:
	scripts/conda-env $(@D) qemu-execve-aarch64=10
	@touch $@
