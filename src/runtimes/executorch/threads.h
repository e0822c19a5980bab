// ExecuTorch's pool of threads. A source build has its header. The wheel leaves that out, and from
// 1.6 has a function that gives the pool's size.
#pragma once

#include <executorch/runtime/kernel/thread_parallel_interface.h>

#if defined(ET_USE_THREADPOOL)
#include <executorch/extension/threadpool/threadpool_guard.h>
#if __has_include(<executorch/extension/threadpool/threadpool.h>)
#define OPKILN_SEES_THREAD_POOL
#include <executorch/extension/threadpool/threadpool.h>
#else
// The wheel exports these, and offers no other way to set the size.
namespace executorch::extension::threadpool {
class ThreadPool {
 public:
  bool _unsafe_reset_threadpool(uint32_t threads);  // NOLINT(readability-identifier-naming)
};
ThreadPool* get_threadpool();
}  // namespace executorch::extension::threadpool
#endif
#endif

namespace opkiln::executorch_runtime {

inline int pool_size() {
#if defined(OPKILN_SEES_THREAD_POOL)
  const auto* pool = ::executorch::extension::threadpool::get_threadpool();
  return pool != nullptr ? static_cast<int>(pool->get_thread_count()) : 1;
#elif defined(ET_USE_THREADPOOL)
  return static_cast<int>(::executorch::extension::get_thread_count());
#else
  return 1;
#endif
}

// Returns whether the pool now has that size. A loaded delegate would keep the old, freed pool.
inline bool resize_pool(int threads) {
#if defined(ET_USE_THREADPOOL)
  auto* pool = ::executorch::extension::threadpool::get_threadpool();
  if (pool != nullptr) pool->_unsafe_reset_threadpool(threads);
#endif
  return pool_size() == threads;
}

// As Context::run_workers.
inline void run_on_pool(int workers, void* data, void (*work)(void* data, int worker)) {
  const auto run = [&](int64_t begin, int64_t /*end*/) { work(data, static_cast<int>(begin)); };
  if (!::executorch::extension::parallel_for(0, workers, 1, run)) work(data, 0);
}

inline bool is_in_parallel_for() {
#if defined(ET_USE_THREADPOOL)
  return ::executorch::extension::threadpool::NoThreadPoolGuard::is_enabled();
#else
  return false;
#endif
}

}  // namespace opkiln::executorch_runtime
