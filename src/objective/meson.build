runtime_sources += files('cross_entropy.cpp', 'dpo.cpp', 'objective.cpp')
