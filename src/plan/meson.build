sim_sources += files()
sim_sources += files('simulate.cpp', 'timeline.cpp', 'virtual_cluster.cpp')
