runtime_sources += files()
