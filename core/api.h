/* What every API header shares. With MS_CDEF, the headers reduce to what LuaJIT's FFI reads. */
#ifndef MS_API_H
#define MS_API_H

#ifdef MS_CDEF
#define MS_API
#define MS_CHECKED
#else
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#define MS_API __attribute__((visibility("default")))
#define MS_CHECKED __attribute__((warn_unused_result))
#endif

#endif
