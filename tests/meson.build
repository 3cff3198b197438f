doctest_dep = dependency('doctest')
doctest_main = static_library('doctest-main', 'support/main.cpp',
  dependencies: doctest_dep, build_by_default: false)

sim_tests = []
foreach room : ['dsl', 'spec', 'schedule', 'protocol', 'plan']
  subdir(room)
endforeach
test('sim', executable('sim-tests', sim_tests,
  dependencies: [actorpp_sim_dep, doctest_dep], link_whole: doctest_main,
  cpp_pch: '../src/pch/sim.hpp', override_options: ['optimization=0'], build_by_default: false),
  timeout: 600)

if not get_option('sim_only')
  runtime_tests = []
  foreach room : ['comm', 'ops', 'store', 'data', 'models', 'engine', 'report', 'actors']
    subdir(room)
  endforeach
  configure_file(input: data_script, output: '@PLAINNAME@', copy: true)
  test('runtime', executable('runtime-tests', runtime_tests,
    dependencies: [actorpp_dep, doctest_dep], link_whole: doctest_main,
    cpp_pch: '../src/pch/runtime.hpp', override_options: ['optimization=0'], build_by_default: false),
  timeout: 600)
endif
