sim_sources += files('callers.cpp', 'group_machine.cpp', 'learning_rate.cpp', 'liveness.cpp',
  'predictions.cpp', 'rounds.cpp',
  'stage_machine.cpp', 'stall_detector.cpp', 'supervisor_ahead.cpp',
  'supervisor_machine.cpp', 'supervisor_requests.cpp',
  'wire.cpp')
