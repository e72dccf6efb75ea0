-- For `luarocks make` in a clone or in the unpacked archive. `make rockspec` writes a copy whose source is an archive
-- or a git URL, for `luarocks build` from anywhere. The C libraries come from the system: libpg_query, libyaml,
-- OpenSSL, libidn and libedit. The Makefile names their Debian packages.
rockspec_format = "3.0"
package = "moonshard"
version = "0.2.0-1"

source = { url = "file://build/moonshard-0.2.0.tar.gz" }

description = {
  summary = "A sharding engine for PostgreSQL that runs inside nginx or LuaJIT",
  license = "Apache-2.0",
}

supported_platforms = { "linux" }

dependencies = { "lua == 5.1", "argparse", "cqueues", "lua-cjson", "luaossl" }

build = {
  type = "make",
  -- An empty list of packages keeps make away from apt.
  variables = { BUILD_PACKAGES = "" },
  install_variables = { BINDIR = "$(BINDIR)", LUADIR = "$(LUADIR)", LIBDIR = "$(LIBDIR)" },
}
