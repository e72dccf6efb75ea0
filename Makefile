# make          builds build/moonshard and the C core
# make test     runs the specs; SPEC=path for one file or folder
# make test-clients   runs JDBC, asyncpg, node-postgres, Django and others against `moonshard serve`
# make test-lapis     runs the Lapis example; Lapis must be on LUA_PATH
# make test-sanitize  runs the C core's specs under ASan and UBSan
# make fuzz     runs each fuzz target for FUZZ_SECONDS=60; `make fuzz-wire` runs one
# make soak     loads nginx through reloads and faults; SECONDS=240
# make demo     shows the engine at work on a throwaway PostgreSQL
# make serve    runs the example service in nginx on throwaway shards; PORT=8080
# make bench    runs the benchmarks; BENCH=name for spec/bench/name_bench.lua
# make install  installs under PREFIX (and DESTDIR); `make uninstall` undoes it
#               OPENRESTY=/usr/local/openresty also puts the library where that nginx looks for it
# make dist     packs the source into build/moonshard-VERSION.tar.gz
# make rockspec writes a rockspec into build/ for that archive, or for GIT_URL=url
# make lint     checks all code; `make format` lays out the C
# Each target first installs the Debian packages that it needs and the system lacks.

# OpenResty's LuaJIT is luajit2 on Debian 12, and luajit on Debian 13.
LUAJIT_PACKAGES = 'luajit2|luajit' 'libluajit2-5.1-dev|libluajit-5.1-dev'
BUILD_PACKAGES = gcc libc6-dev pkg-config $(LUAJIT_PACKAGES) libpg-query-dev libyaml-dev libssl-dev \
	libidn-dev libedit-dev lua-argparse lua-cjson lua-cqueues lua-filesystem lua-luaossl tzdata
DEMO_PACKAGES = postgresql
SERVE_PACKAGES = postgresql nginx libnginx-mod-http-lua
TEST_PACKAGES = postgresql lua-busted nginx libnginx-mod-http-lua pgbouncer wrk python3-psycopg curl
CLIENT_PACKAGES = python3-asyncpg python3-psycopg2 python3-django python3-sqlalchemy python3-alembic \
	libpostgresql-jdbc-java default-jdk-headless nodejs
FUZZ_PACKAGES = clang libclang-rt-dev llvm
LINT_PACKAGES = clang-format clang-tidy lua-check

CFLAGS ?= -O2 -g
STRICT = -std=c11 -D_GNU_SOURCE -Wall -Wextra -Werror
CORE_LIBS = -Wl,--exclude-libs,ALL -l:libpg_query.a -lyaml -lcrypto -lidn -lpthread -lm
# Left to the shell, because make would expand these before the packages are installed.
LUAJIT_CFLAGS = $$(pkg-config --cflags luajit)
LUAJIT_LIBS = $$(pkg-config --libs luajit)

CORE_HEADERS = $(wildcard core/*.h)
CORE_SOURCES = $(wildcard core/*.c)
CORE_OBJECTS = $(CORE_SOURCES:core/%.c=build/obj/%.o)
C_FILES = $(shell find core bindings spec -name '*.[ch]' | sort)
SANITIZE = -O1 -g -fno-omit-frame-pointer -fsanitize=address,undefined -fno-sanitize-recover=all
CORE_SPECS = $(patsubst %,spec/unit/%_spec.lua,array json key lex parse shape snowflake splice uuid wire yaml) \
	$(patsubst %,spec/integration/%_spec.lua,array connection copy_from finish key merge_sort range_list_hash result values)
FUZZ_TARGETS = $(basename $(notdir $(wildcard spec/fuzz/*.c)))
LANGUAGE_SERVER = build/tools/bin/lua-language-server

PREFIX ?= /usr/local
BINDIR = $(PREFIX)/bin
LUADIR = $(PREFIX)/share/lua/5.1
LIBDIR = $(PREFIX)/lib/lua/5.1
OPENRESTY_DIRS = LUADIR="$(OPENRESTY)/site/lualib" LIBDIR="$(OPENRESTY)/site/lualib"

VERSION = $(shell sed -n 's/^return "\(.*\)"$$/\1/p' lua/moonshard/version.lua)
DIST_FILES = .busted .ci .clang-format .clang-tidy .luacheckrc .luarc.json Makefile LICENSE \
	$(wildcard *.md *.rockspec) bindings core demo docs lua rules spec
ARCHIVE = build/moonshard-$(VERSION).tar.gz
ROCKSPEC = moonshard-$(VERSION)-1.rockspec

SPEC ?= spec
SECONDS ?= 240
FUZZ_SECONDS ?= 60
BENCH ?= *
PORT ?= 8080

MAKEFLAGS += --no-print-directory
.DELETE_ON_ERROR:
.PHONY: test-clients test-lapis test-sanitize fuzz $(FUZZ_TARGETS:%=fuzz-%)
.PHONY: all packages install install-library uninstall uninstall-library dist rockspec
.PHONY: test soak demo serve bench lint lint-c lint-lua lint-types format clean

all: build/moonshard build/lib/moonshard/libcore.so build/lua/moonshard/cdef.lua

# One call for all the goals, so that apt runs at most once.
packages:
	@.ci/install-packages $(BUILD_PACKAGES) \
		$(if $(filter test% soak,$(MAKECMDGOALS)),$(TEST_PACKAGES)) \
		$(if $(filter test-clients,$(MAKECMDGOALS)),$(CLIENT_PACKAGES)) \
		$(if $(filter fuzz%,$(MAKECMDGOALS)),$(FUZZ_PACKAGES)) \
		$(if $(filter demo,$(MAKECMDGOALS)),$(DEMO_PACKAGES)) \
		$(if $(filter serve,$(MAKECMDGOALS)),$(SERVE_PACKAGES)) \
		$(if $(filter bench,$(MAKECMDGOALS)),$(TEST_PACKAGES) wrk lua-lpeg) \
		$(if $(filter lint% format,$(MAKECMDGOALS)),$(LINT_PACKAGES))

build/obj/%.o: core/%.c $(CORE_HEADERS) | packages
	@mkdir -p $(@D)
	$(CC) $(STRICT) -fPIC -fvisibility=hidden $(CPPFLAGS) $(CFLAGS) -c $< -o $@

build/lib/moonshard/libcore.so: $(CORE_OBJECTS)
	@mkdir -p $(@D)
	$(CC) -shared $(LDFLAGS) $^ $(CORE_LIBS) -o $@

# The FFI declarations, beside links that give the bindings their module names.
build/lua/moonshard/cdef.lua: $(CORE_HEADERS) | packages
	@mkdir -p $(@D)
	@for part in ffi standalone nginx; do ln -sfn ../../../bindings/$$part $(@D)/$$part; done
	{ echo 'return [[' && $(CC) -E -P -DMS_CDEF core/moonshard.h && echo ']]'; } > $@

build/moonshard: $(wildcard bindings/standalone/*.[ch]) | packages
	@mkdir -p $(@D)
	$(CC) $(STRICT) $(LUAJIT_CFLAGS) $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) $(filter %.c,$^) $(LUAJIT_LIBS) -ledit -o $@

install: install-library
	install -D -m 755 build/moonshard "$(DESTDIR)$(BINDIR)/moonshard"
	$(if $(OPENRESTY),$(MAKE) install-library $(OPENRESTY_DIRS))

# `install` replaces a file instead of writing into it, so a running nginx keeps the core that it has mapped.
install-library: all
	rm -rf "$(DESTDIR)$(LUADIR)/moonshard"
	install -D -m 755 build/lib/moonshard/libcore.so "$(DESTDIR)$(LIBDIR)/moonshard/libcore.so"
	@for file in $$(find -L lua build/lua -name '*.lua'); do \
		install -D -m 644 $$file "$(DESTDIR)$(LUADIR)/$${file#*lua/}" || exit; \
	done

uninstall: uninstall-library
	rm -f "$(DESTDIR)$(BINDIR)/moonshard"
	$(if $(OPENRESTY),$(MAKE) uninstall-library $(OPENRESTY_DIRS))

uninstall-library:
	rm -f "$(DESTDIR)$(LUADIR)/moonshard.lua"
	rm -rf "$(DESTDIR)$(LUADIR)/moonshard" "$(DESTDIR)$(LIBDIR)/moonshard"

dist:
	@mkdir -p build
	tar --create --gzip --file "$(ARCHIVE)" --sort=name --owner=0 --group=0 --numeric-owner \
		--transform 's,^,moonshard-$(VERSION)/,S' $(DIST_FILES)

# LuaRocks takes the source from the URL in the rockspec, and marks a git URL with "git+".
rockspec: $(if $(GIT_URL),,dist)
	@mkdir -p build
	@url="$(GIT_URL)"; case "$$url" in \
		"") url="file://$$(realpath "$(ARCHIVE)")" ;; \
		git://* | git+*) ;; \
		*://*) url="git+$$url" ;; \
		*:*) url="git+ssh://$$url" ;; \
		*) url="git+file://$$(realpath "$$url")" ;; \
	esac; \
	{ grep -v -e '^source = ' -e '^--' $(ROCKSPEC); printf '\nsource = { url = [[%s]] }\n' "$$url"; } > build/$(ROCKSPEC)
	@echo "luarocks --lua-version 5.1 build build/$(ROCKSPEC)"

test: all
	@build/moonshard lua spec/support/parallel.lua $(SPEC)

test-clients: all build/node-pg/unpacked
	@build/moonshard lua spec/support/run.lua spec/clients/drivers.lua

test-lapis: all
	@build/moonshard lua spec/support/run.lua spec/lapis/example.lua

# Unpacked and not installed, since apt would insist on Debian's own Node.js.
build/node-pg/unpacked: | packages
	rm -rf $(@D) && mkdir -p $(@D)
	cd $(@D) && apt-get download node-pg node-split2 node-xtend && for deb in *.deb; do dpkg-deb -x $$deb . || exit; done
	touch $@

# A second interpreter, which finds the instrumented core beside it.
build/sanitize/moonshard: $(wildcard bindings/standalone/*.[ch]) $(CORE_SOURCES) $(CORE_HEADERS) | packages
	@mkdir -p $(@D)/lib/moonshard
	@ln -sfn ../lua $(@D)/lua
	$(CC) $(STRICT) $(SANITIZE) -fPIC -shared $(CORE_SOURCES) $(CORE_LIBS) -o $(@D)/lib/moonshard/libcore.so
	$(CC) $(STRICT) $(SANITIZE) $(LUAJIT_CFLAGS) $(filter bindings/%.c,$^) $(LUAJIT_LIBS) -ledit -o $@

# The core's scratch memory lives as long as the process. Leaks are left to the fuzz targets, which free it.
test-sanitize: all build/sanitize/moonshard
	@LUA_PATH='$(CURDIR)/lua/?.lua;;' ASAN_OPTIONS=detect_leaks=0 \
		build/sanitize/moonshard lua spec/support/run.lua $(CORE_SPECS)

build/fuzz/libcore.a: $(CORE_SOURCES) $(CORE_HEADERS) | packages
	@mkdir -p $(@D)
	cd $(@D) && clang $(STRICT) $(SANITIZE) -fsanitize=fuzzer-no-link -c $(CORE_SOURCES:%=../../%)
	$(AR) rcs $@ $(CORE_SOURCES:core/%.c=$(@D)/%.o)

$(FUZZ_TARGETS:%=build/fuzz/%): build/fuzz/%: spec/fuzz/%.c spec/fuzz/fuzz.h build/fuzz/libcore.a
	clang $(STRICT) $(SANITIZE) -fsanitize=fuzzer -Icore $< build/fuzz/libcore.a $(CORE_LIBS) -o $@

fuzz: $(FUZZ_TARGETS:%=fuzz-%)

# The corpus is kept from run to run. An input that fails is saved beside it.
$(FUZZ_TARGETS:%=fuzz-%): fuzz-%: build/fuzz/% all
	@mkdir -p $<-corpus
	@build/moonshard lua spec/fuzz/seeds.lua $* $<-corpus
	$< -max_total_time=$(FUZZ_SECONDS) -timeout=20 -verbosity=0 -print_final_stats=1 -artifact_prefix=$<- $<-corpus

soak: all
	@build/moonshard lua spec/stress/soak/run.lua $(SECONDS)

demo: all
	@build/moonshard lua --sandbox rules/orders/rules.yaml demo/demo.lua

serve: all
	@build/moonshard lua demo/serve.lua $(PORT)

bench: all
	@for file in spec/bench/$(BENCH)_bench.lua; do build/moonshard lua $$file || exit; done

lint: lint-c lint-lua lint-types

lint-c: all
	clang-format --dry-run --Werror $(C_FILES)
	printf '%s\n' $(filter %.c,$(C_FILES)) | \
		xargs -P "$$(nproc)" -I{} clang-tidy --quiet {} -- $(STRICT) -fno-caret-diagnostics -Icore $(LUAJIT_CFLAGS)

lint-lua: | packages
	luacheck --quiet .

lint-types: $(LANGUAGE_SERVER)
	$(LANGUAGE_SERVER) --check . --checklevel Warning --logpath build/tools/log --metapath build/tools/meta

$(LANGUAGE_SERVER):
	@command -v micromamba > /dev/null || { echo 'lua-language-server is installed with micromamba: put it on PATH' >&2; exit 1; }
	micromamba create --yes --quiet --prefix "$(CURDIR)/build/tools" --override-channels --channel conda-forge \
		lua-language-server=3.17

format: | packages
	clang-format -i $(C_FILES)

clean:
	rm -rf build
