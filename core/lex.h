#ifndef MS_LEX_H
#define MS_LEX_H

#include "api.h"

#endif
