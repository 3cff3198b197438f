sim_sources += files(
  'group_machine.cpp',
  'learning_rate.cpp',
  'liveness.cpp',
  'placement.cpp',
  'stage_machine.cpp',
  'supervisor_machine.cpp',
  'wire.cpp',
)
