sim_sources += files()
sim_sources += files('timeline.cpp')
