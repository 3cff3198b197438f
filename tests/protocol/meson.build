sim_tests += files()
