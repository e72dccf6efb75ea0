#ifndef MS_PARSE_H
#define MS_PARSE_H

#include "api.h"

#endif
