#ifndef MS_SCRAM_H
#define MS_SCRAM_H

#include "api.h"

#endif
