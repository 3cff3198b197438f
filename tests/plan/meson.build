sim_tests += files(
  'partition_test.cpp',
  'resolve_test.cpp',
)
