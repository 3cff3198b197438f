#pragma once

#include <ATen/Parallel.h>
#include <dlfcn.h>

#include <mutex>
#include <utility>

namespace actorpp {

/// How many threads the calling thread's operations use. Unlike at::set_num_threads, it leaves the
/// rest of the process alone.
inline void use_threads_here(int threads) {
  thread_local int in_use = 0;
  if (std::exchange(in_use, threads) == threads) return;
  {
    // A thread's first such call applies the process's setting. After a fork it also makes
    // LibTorch's pool anew, which two threads must not do at once.
    static std::mutex mutex;
    const std::scoped_lock lock(mutex);
    at::get_num_threads();
  }
  // By name, since the OpenMP and the MKL that count are those which LibTorch has loaded.
  for (const char* name : {"omp_set_num_threads", "MKL_Set_Num_Threads_Local"}) {
    if (void* set = dlsym(RTLD_DEFAULT, name)) reinterpret_cast<void (*)(int)>(set)(threads);
  }
}

}  // namespace actorpp
