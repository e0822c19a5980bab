#pragma once

#include <exception>
#include <new>

#include "opkiln/status.h"

namespace opkiln::text {

// Runs `step`, and returns what it threw.
template <class Step>
Status as_status(Step step) noexcept {
  try {
    step();
    return Status::success();
  } catch (const std::bad_alloc&) {
    return Status::error("out of memory");
  } catch (const std::exception& error) {
    return Status::error("%s", error.what());
  } catch (...) {
    return Status::error("the callback threw an exception");
  }
}

}  // namespace opkiln::text
