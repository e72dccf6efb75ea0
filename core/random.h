#ifndef MS_RANDOM_H
#define MS_RANDOM_H

#include "api.h"

#endif
