CFLAGS ?= -O2 -g
CORE_CFLAGS = -std=c11 -D_GNU_SOURCE -Wall -Wextra -Werror -fPIC -fvisibility=hidden
CORE_LIBS = -Wl,--exclude-libs,ALL -l:libpg_query.a -lyaml -lcrypto -lpthread -lm

.PHONY: all
all: build/lib/moonshard/libcore.so build/lua/moonshard/cdef.lua

build/obj/%.o: core/%.c $(wildcard core/*.h)
	@mkdir -p $(@D)
	$(CC) $(CORE_CFLAGS) $(CFLAGS) -c $< -o $@

build/lib/moonshard/libcore.so: $(patsubst core/%.c,build/obj/%.o,$(wildcard core/*.c))
	@mkdir -p $(@D)
	$(CC) -shared $(LDFLAGS) $^ $(CORE_LIBS) -o $@

build/lua/moonshard/cdef.lua: $(wildcard core/*.h)
	@mkdir -p $(@D)
	for part in ffi standalone nginx; do ln -sfn ../../../bindings/$$part $(@D)/$$part; done
	{ echo 'return [['; $(CC) -E -P -DMS_CDEF core/moonshard.h; echo ']]'; } > $@
