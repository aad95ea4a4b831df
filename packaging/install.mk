# make install       into PREFIX, below DESTDIR if that is set
# make uninstall     with the same variables
# make dist          a tarball and a .deb, under build/dist
# make test-install  tries these, and cargo install, without changing the system

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
DIST ?= $(BUILD)/dist
VERSION := $(shell sed -n '0,/^version/s/^version = "\(.*\)"/\1/p' Cargo.toml)

INSTALL_FILES = BUILD="$(BUILD)" VERSION="$(VERSION)" DESTDIR="$(DESTDIR)" PREFIX="$(PREFIX)" \
	LIBDIR="$(LIBDIR)" PROVIDERDIR="$(PROVIDERDIR)" CC="$(CC)" packaging/files

.PHONY: install uninstall dist test-install

# Under sudo there is often no cargo, and a build would leave root's files in the checkout.
install: $(if $(SUDO_USER),,all)
	@$(INSTALL_FILES) install

uninstall:
	@$(INSTALL_FILES) uninstall

dist: all
	@scripts/need-packages dpkg-dev
	@BUILD="$(BUILD)" VERSION="$(VERSION)" packaging/dist "$(DIST)"

# One job, which leaves cargo the network that it needs to reach its registry.
test-install: all test-packages
	@scripts/need-packages dpkg-dev git groff-base pkgconf
	@PROFILE=$(PROFILE) TEST_JOBS=1 TEST_TIMEOUT=$${TEST_TIMEOUT:-600} $(RUN_TESTS) c-tests/install/run
