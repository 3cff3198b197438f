sim_tests += files(
  'advice_test.cpp',
  'axes_test.cpp',
  'cgroup_test.cpp',
  'default_layout_test.cpp',
  'memory_test.cpp',
  'partition_test.cpp',
  'planner_test.cpp',
  'precision_test.cpp',
  'rebalancer_test.cpp',
  'resolve_test.cpp',
  'traffic_test.cpp',
)
sim_tests += files('gpu_places_test.cpp')
