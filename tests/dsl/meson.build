sim_tests += files('device_map_test.cpp', 'refusal_test.cpp', 'schema_test.cpp', 'topology_test.cpp')
