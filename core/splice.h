#ifndef MS_SPLICE_H
#define MS_SPLICE_H

#include "api.h"

#endif
