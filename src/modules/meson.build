runtime_sources += files(
  'autocast.cpp',
  'bind_data.cpp',
  'bind_model.cpp',
  'buffers.cpp',
  'differentiate.cpp',
  'initial_weights.cpp',
  'inventory.cpp',
  'layers.cpp',
  'own_kernels.cpp',
  'parameters.cpp',
  'product_node.cpp',
  'seeded_draws.cpp',
  'split_backward.cpp',
  'token_layers.cpp',
  'trace.cpp',
  'transformers_backend.cpp',
)
# It defines NDEBUG.
runtime_lone_sources += files('probe.cpp')

# torch::nn's headers have a folder of their own, and only this file needs them.
torch_nn_dep = declare_dependency(compile_args: ['-idirafter',
  dependency('libtorch').get_variable('root') / 'include/torch/csrc/api/include'])
runtime_libraries += static_library('actorpp-nn', 'made_layer.cpp',
  dependencies: [runtime_deps, torch_nn_dep])
