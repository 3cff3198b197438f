nn_sources = files('modules_test.cpp', 'split_test.cpp', '../../examples/check/plain.cpp')
nn_examples = {}
foreach name : ['data-parallel', 'pipelined-convnet', 'own-loop', 'own-schedule']
  nn_examples += {name: files('../../examples' / name.underscorify() + '.cpp')}
  nn_sources += nn_examples[name]
endforeach
# One target compiles every program that uses torch::nn, so that they share its precompiled headers.
nn_programs = static_library('nn-programs', nn_sources,
  dependencies: [actorpp_dep, torch_nn_dep, doctest_dep],
  cpp_pch: '../../src/pch/nn.hpp', override_options: ['optimization=0'], build_by_default: false)
plain_check = nn_programs.extract_objects('../../examples/check/plain.cpp')
module_tests = executable('module-tests',
  objects: [nn_programs.extract_objects('modules_test.cpp', 'split_test.cpp'), plain_check],
  dependencies: actorpp_dep, build_by_default: false)
test('modules', module_tests, env: {'OMP_WAIT_POLICY': 'passive'}, timeout: 300)
test('modules on ranks', mpirun, args: ['-n', '2', module_tests, '--test-case=random layouts*'],
  timeout: 300)
