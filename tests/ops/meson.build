runtime_tests += files()
