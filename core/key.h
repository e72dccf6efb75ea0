#ifndef MS_KEY_H
#define MS_KEY_H

#include "api.h"

#endif
