sim_sources += files('simulate.cpp', 'timeline.cpp', 'virtual_cluster.cpp')
sim_sources += files(
  'costs.cpp',
  'describe.cpp',
  'devices.cpp',
  'given_split.cpp',
  'hardware.cpp',
  'memory.cpp',
  'partition.cpp',
  'resolve.cpp',
  'split.cpp',
  'step_time.cpp',
  'text.cpp',
)
