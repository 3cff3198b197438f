runtime_sources += files('block_graphs.cpp', 'engine.cpp', 'feed.cpp', 'fp8_group.cpp',
  'fp8_transfer.cpp', 'loading.cpp', 'operator_profiler.cpp', 'predictions.cpp',
  'snapshot_keeper.cpp', 'worker.cpp', 'worker_state.cpp')

# at::RecordFunction's members depend on NDEBUG, which LibTorch's releases are built with.
runtime_libraries += static_library('actorpp-aten-observer', 'aten_observer.cpp',
  include_directories: includes, dependencies: runtime_deps, cpp_args: '-DNDEBUG')
