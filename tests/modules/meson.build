plain_check = declare_dependency(dependencies: [actorpp_dep, torch_nn_dep],
  link_with: static_library('plain-check', '../../examples/check/plain.cpp',
    dependencies: [actorpp_dep, torch_nn_dep], override_options: ['optimization=0'],
    build_by_default: false))
module_tests = executable('module-tests', 'modules_test.cpp',
  dependencies: [plain_check, doctest_dep], override_options: ['optimization=0'],
  build_by_default: false)
test('modules', module_tests, env: {'OMP_WAIT_POLICY': 'passive'}, timeout: 300)
test('modules on ranks', mpirun, args: ['-n', '2', module_tests, '--test-case=random layouts*'],
  timeout: 300)
