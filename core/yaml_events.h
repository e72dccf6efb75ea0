#ifndef MS_YAML_EVENTS_H
#define MS_YAML_EVENTS_H

#include "api.h"

#endif
