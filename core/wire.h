#ifndef MS_WIRE_H
#define MS_WIRE_H

#include "api.h"

#endif
