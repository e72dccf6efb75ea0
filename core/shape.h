#ifndef MS_SHAPE_H
#define MS_SHAPE_H

#include "api.h"

#endif
