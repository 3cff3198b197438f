runtime_sources += files('bucket_state.cpp', 'distributed_muon.cpp', 'frozen_loading.cpp',
  'gradient_reducer.cpp', 'memory_tracker.cpp',
  'parameter_gatherer.cpp', 'segment.cpp')
