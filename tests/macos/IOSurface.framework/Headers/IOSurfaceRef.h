// Stands in for Apple's header, with all that metal-cpp takes from it.
#pragma once

using IOSurfaceRef = struct IOSurface*;
