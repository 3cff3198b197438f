runtime_sources += files('block_graphs.cpp', 'engine.cpp', 'feed.cpp', 'fp8_transfer.cpp',
  'loading.cpp', 'worker.cpp')
