sim_sources += files(
  'callers.cpp',
  'group_machine.cpp',
  'learning_rate.cpp',
  'liveness.cpp',
  'placement.cpp',
  'stage_machine.cpp',
  'supervisor_machine.cpp',
  'supervisor_requests.cpp',
  'wire.cpp',
)
