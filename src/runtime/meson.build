runtime_sources += files('checked_topology.cpp', 'client_batch.cpp', 'gemm_choice.cpp',
  'generation.cpp', 'gpus.cpp',
  'layer_timing.cpp', 'memory_limit.cpp',
  'node_share.cpp', 'overwrite.cpp', 'parameters.cpp', 'recorded_run.cpp',
  'recorder.cpp', 'reference.cpp',
  'resume.cpp', 'run_inputs.cpp', 'runtime.cpp', 'session.cpp', 'shared_checksums.cpp',
  'snapshot_start.cpp', 'startup.cpp',
  'state.cpp', 'stored_run.cpp', 'training.cpp', 'weights.cpp')
