sim_tests += files(
  'crash_test.cpp',
  'liveness_test.cpp',
  'random_topology_test.cpp',
  'scale_test.cpp',
  'simulate_test.cpp',
  'supervisor_test.cpp',
  'toy_job.cpp',
  'toy_model.cpp',
  'program_test.cpp',
  'stall_test.cpp',
  'toy_stage.cpp',
  'wire_test.cpp',
)
