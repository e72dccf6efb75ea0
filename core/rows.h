#ifndef MS_ROWS_H
#define MS_ROWS_H

#include "api.h"

#endif
