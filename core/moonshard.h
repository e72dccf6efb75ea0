/* The C core's API. The FFI declarations are derived from this file. */
#ifndef MOONSHARD_H
#define MOONSHARD_H

#include "api.h"

#include "lex.h"
#include "parse.h"
#include "script.h"
#include "shape.h"
#include "splice.h"
#include "split.h"

#include "hash.h"
#include "key.h"
#include "yaml_events.h"

#include "certificate.h"
#include "cipher.h"
#include "clock.h"
#include "random.h"
#include "snowflake.h"

#include "arrays.h"
#include "binary.h"
#include "copy.h"
#include "copy_out.h"
#include "frontend.h"
#include "merge.h"
#include "rows.h"
#include "scram.h"
#include "values.h"
#include "wire.h"

#endif
