# The emulated GPU. scripts/emulate-gpu preloads the first library, which loads the second.
cuda_headers = []
foreach dependency : cuda_deps
  cuda_headers += dependency.partial_dependency(compile_args: true, includes: true)
endforeach

# Real models spend their time in these. An unaligned access traps, as it would on a GPU.
emulated_kernels = static_library('emulated-kernels', files('fibers.cpp', 'kernels.cpp'),
  include_directories: includes, dependencies: cuda_headers, build_by_default: false,
  cpp_args: ['-Wno-unknown-pragmas', '-Wno-sign-compare', '-fno-strict-aliasing',
    '-fcf-protection=none', '-fno-semantic-interposition', '-fsanitize=alignment',
    '-fsanitize-undefined-trap-on-error'])

# Under the driver's name, so that a dlopen of the driver finds it too.
emulated_runtime = shared_library('cuda',
  files('counts.cpp', 'cublas_lt.cpp', 'devices.cpp', 'graphs.cpp', 'launches.cpp', 'memory.cpp',
    'nccl.cpp', 'nccl_communicator.cpp', 'nccl_operations.cpp', 'races.cpp', 'streams.cpp'),
  link_whole: emulated_kernels,
  soversion: '1', include_directories: includes, dependencies: [cuda_headers, dependency('threads')],
  override_options: ['optimization=1'], build_by_default: false)
emulated_operators = shared_module('emulated-operators',
  files('attention_rules.cpp', 'libraries.cpp', 'operators.cpp', 'rules.cpp'),
  include_directories: includes, dependencies: cuda_deps, link_with: emulated_runtime,
  build_rpath: rpath, override_options: ['optimization=1'], build_by_default: false)
emulator = [emulated_runtime, emulated_operators]
alias_target('emulator', emulator)
