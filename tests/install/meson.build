# Another project, which finds actorpp installed or in subprojects/.
project('consumer', 'cpp', default_options: ['cpp_std=c++20', 'debug=false'])

actorpp = dependency('actorpp')
executable('trainer', 'trainer.cpp', dependencies: actorpp)
executable('simulator', 'simulator.cpp', dependencies: dependency('actorpp-sim'))

if import('fs').is_dir('examples')
  executable('data-parallel', 'examples/data_parallel.cpp', 'examples/check/plain.cpp',
    dependencies: actorpp)
endif
