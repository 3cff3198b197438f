# The emulated GPU. scripts/emulate-gpu preloads the first library, which loads the second.
cuda_headers = []
foreach dependency : cuda_deps
  cuda_headers += dependency.partial_dependency(compile_args: true, includes: true)
endforeach

# Under the driver's name, so that a dlopen of the driver finds it too.
emulated_runtime = shared_library('cuda',
  files('counts.cpp', 'devices.cpp', 'graphs.cpp', 'launches.cpp', 'memory.cpp', 'nccl.cpp',
    'nccl_communicator.cpp', 'nccl_operations.cpp', 'races.cpp', 'streams.cpp'),
  soversion: '1', include_directories: includes, dependencies: [cuda_headers, dependency('threads')],
  override_options: ['optimization=1'], build_by_default: false)
emulated_operators = shared_module('emulated-operators',
  files('attention_rules.cpp', 'operators.cpp', 'rules.cpp'),
  include_directories: includes, dependencies: cuda_deps, link_with: emulated_runtime,
  build_rpath: rpath, override_options: ['optimization=1'], build_by_default: false)
emulator = [emulated_runtime, emulated_operators]
alias_target('emulator', emulator)
