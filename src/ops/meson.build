runtime_sources += files(
  'buffer_pool.cpp',
  'cpu/experts.cpp',
  'cpu/gemm.cpp',
  'cpu/halves.cpp',
  'cpu/layers.cpp',
  'cpu/linear_attention.cpp',
  'cpu/parameters.cpp',
  'cpu/products.cpp',
  'cpu/support.cpp',
  'cuda/attention.cpp',
  'cuda/experts.cpp',
  'cuda/kernel_table.cpp',
  'cuda/layers.cpp',
  'cuda/packed_attention.cpp',
  'cuda/parameters.cpp',
  'cuda/products.cpp',
  'cuda/self_checks.cpp',
  'cuda/tiled_attention.cpp',
  'experts.cpp',
  'fp8.cpp',
  'linear_attention.cpp',
  'nf4.cpp',
  'ops.cpp',
  'random_key.cpp',
  'reference/attention.cpp',
  'reference/experts.cpp',
  'reference/fp8.cpp',
  'reference/layers.cpp',
  'reference/linear_attention.cpp',
  'reference/nf4.cpp',
  'reference/optimizers.cpp',
  'reference/random.cpp',
)

# What NVRTC reads.
kernel_sources = files('activation.hpp', 'random_bits.hpp', 'cuda/kernels/all.cu',
  'cuda/kernels/arguments.hpp')
foreach name : ['attention', 'elementwise', 'experts', 'flat', 'fp8', 'memory', 'nf4', 'norm', 'ptx', 'random',
                'reduce', 'softmax', 'tiles']
  kernel_sources += files(f'cuda/kernels/@name@.cuh')
endforeach

# One source, compiled for each instruction set; cpu/support.cpp picks among them at run time.
simd_sources = files(
  'cpu/simd/attention.cpp',
  'cpu/simd/convolution.cpp',
  'cpu/simd/entries.cpp',
  'cpu/simd/gated_delta.cpp',
  'cpu/simd/halves.cpp',
  'cpu/simd/layers.cpp',
  'cpu/simd/multiply.cpp',
  'cpu/simd/optimizers.cpp',
  'cpu/simd/random.cpp',
  'cpu/simd/tiles.cpp',
)
instruction_sets = {'baseline': []}
if host_machine.cpu_family() == 'x86_64'
  instruction_sets += {
    'avx2': ['-mavx2', '-mfma', '-mf16c'],  # F16C is older than both
    'avx512': ['-mavx512f', '-mavx512dq', '-mfma', '-mprefer-vector-width=512'],
  }
endif
foreach name, flags : instruction_sets
  runtime_libraries += static_library('actorpp-' + name, simd_sources,
    include_directories: includes, override_options: ['optimization=2'],
    cpp_args: flags + ['-DACTORPP_INSTRUCTION_SET=' + name, '-ffp-contract=fast', '-fno-math-errno'])
endforeach
