#ifndef MS_SNOWFLAKE_H
#define MS_SNOWFLAKE_H

#include "api.h"

#endif
