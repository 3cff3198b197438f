sim_sources += files('simulate.cpp', 'timeline.cpp', 'virtual_cluster.cpp')
sim_sources += files(
  'advice.cpp',
  'axes.cpp',
  'costs.cpp',
  'describe.cpp',
  'devices.cpp',
  'forecast.cpp',
  'given_split.cpp',
  'hardware.cpp',
  'measured_costs.cpp',
  'memory.cpp',
  'partition.cpp',
  'planner.cpp',
  'reasons.cpp',
  'rebalancer.cpp',
  'resolve.cpp',
  'resplit.cpp',
  'shape_fitter.cpp',
  'split.cpp',
  'step_time.cpp',
  'text.cpp',
)
sim_sources += files('gpu_places.cpp')
