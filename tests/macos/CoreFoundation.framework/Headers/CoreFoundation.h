// Stands in for Apple's header, with all that metal-cpp takes from it.
#pragma once

#include <TargetConditionals.h>
#include <dispatch/dispatch.h>
#include <mach/mach.h>

using CFTimeInterval = double;
