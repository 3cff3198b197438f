doctest_dep = dependency('doctest')
doctest_main = static_library('doctest-main', 'support/main.cpp',
  dependencies: doctest_dep, build_by_default: false)

test('sim', executable('sim-tests', units['sim_tests'],
  dependencies: [actorpp_sim_dep, doctest_dep], link_whole: doctest_main,
  override_options: ['optimization=0'], build_by_default: false),
  timeout: 600)

if not get_option('sim_only')
  if cuda_deps.length() > 0
    subdir('emulator')
  endif
  test('runtime', executable('runtime-tests', units['runtime_tests'],
    dependencies: [actorpp_dep, doctest_dep], link_whole: doctest_main,
    cpp_pch: '../src/pch/runtime.hpp', override_options: ['optimization=0'], build_by_default: false),
  env: {'OMP_WAIT_POLICY': 'passive'},  # the test programs run side by side
  depends: file_faults, timeout: 600)

  # One suite for every transport. MPICH takes each rank for a host of its own under NOLOCAL.
  on_ranks = executable('rank-tests', units['rank_tests'],
    'support/caf_ordering.cpp', 'support/ranks.cpp',
    dependencies: [actorpp_dep, doctest_dep],
    cpp_pch: '../src/pch/runtime.hpp', override_options: ['optimization=0'], build_by_default: false)
  mpirun = find_program(get_option('mpi') != '' ? get_option('mpi') / 'bin/mpirun' :
    [venv / 'bin/mpirun', 'mpirun.mpich', 'mpirun'])
  test('one process', on_ranks, timeout: 300)
  test('one host', mpirun, args: ['-n', '4', on_ranks], timeout: 300)
  test('two hosts', mpirun, args: ['-n', '2', on_ranks], timeout: 300,
    env: {'MPIR_CVAR_NOLOCAL': '1', 'UCX_TLS': 'tcp,self', 'UCX_NET_DEVICES': 'lo'})
  whole_hosts = executable('whole-hosts', 'runtime/whole_clients.cpp', dependencies: actorpp_dep,
    override_options: ['optimization=0'], build_by_default: false)
  foreach host, expected : {
    'serialized': 'MPI_THREAD_MULTIPLE',
    'finalizes': 'called MPI_Finalize',
    'freezes': 'rank 1 is lost',
    'returns-errors': 'rank 0 .*an MPI call at mpi_transport',
  }
    test('host, ' + host, find_program('sh'), timeout: 120,
      args: ['-c', '"$0" -n 2 "$1" "$2" | grep "$3"', mpirun.full_path(), whole_hosts, host, expected])
  endforeach
  subdir('modules')
  if cuda_deps.length() > 0
    emulate_gpu = find_program('../scripts/emulate-gpu')
    on_gpus = ['--gpus', '3', mpirun.full_path(), '-n']
    foreach name, run : {
      'NCCL': ['nccl', ['3', on_ranks, '--source-file=*comm/*']],
      'jobs': ['staged', ['2', on_ranks, '--source-file=*actors/*', '--test-case-exclude=live*']],
      'host memory': ['staged', ['3', on_ranks, '--source-file=*comm/*']],
      # That subcase is a device-side assertion, which ends the process.
      'modules': ['', ['1', module_tests, '--subcase-exclude=a counter*',
        '--test-case-exclude=*change no bit']],
    }
      test('emulated GPU, ' + name, emulate_gpu, args: on_gpus + run[1], depends: emulator,
        env: {'TRANSPORT': run[0], 'TEST_DEVICE': 'cuda', 'ACTORPP_TEST_LAYOUTS': '8'}, timeout: 300)
    endforeach
    foreach order, name : {'0': 'forwards', '1': 'backwards', '2': 'shuffled'}
      test('emulated GPU, kernels ' + name, emulate_gpu, depends: emulator, timeout: 300,
        args: [on_ranks, '--source-file=*ops/cuda_*', order == '0' ? [] : '--test-case-exclude=*2^31'],
        env: {'TRANSPORT': 'staged', 'EMULATED_THREAD_ORDER': order})
    endforeach
  endif
endif

# install/ is a project of its own. These targets give clang-tidy its files' flags.
executable('consumer-simulator', 'install/simulator.cpp', dependencies: public_sim_dep,
  build_by_default: false)
if not get_option('sim_only')
  executable('consumer-trainer', 'install/trainer.cpp', dependencies: public_dep,
    build_by_default: false)
endif
