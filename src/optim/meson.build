runtime_sources += files('muon.cpp', 'optimizer.cpp')
