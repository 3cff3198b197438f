project('cuda', 'cpp', meson_version: '>=1.3')

# LibTorch's CUDA half and the runtime that it was built for. Not found if LibTorch has none.
fs = import('fs')
cpp = meson.get_compiler('cpp')
torch = dependency('libtorch').get_variable('root')
toolkit = get_option('cuda') != '' ? get_option('cuda') : fs.parent(torch) / 'nvidia/cu13'

cuda = dependency('', required: false)
library_folders = []
libraries = {}
if not fs.exists(torch / 'lib/libtorch_cuda.so')
  message('LibTorch has no CUDA, so this build runs only on the CPU')
elif not fs.exists(toolkit / 'include/crt/host_defines.h')
  warning(toolkit, 'has no CUDA headers, so this build runs only on the CPU. For a CUDA 13 wheel,',
    'pip install "nvidia-cuda-crt==13.0.*" "nvidia-cuda-cccl==13.0.*"; or set -Dcuda=FOLDER')
else
  # The wheel's cuBLAS must not meet another release's cuBLASLt.
  of_cuda_12_wheel = fs.parent(torch) / 'nvidia/cublas/lib/libcublasLt.so.12'
  foreach file : [fs.parent(torch) / 'nvidia/cu13/lib/libcublasLt.so.13', of_cuda_12_wheel]
    if 'cublasLt' not in libraries and fs.exists(file)
      libraries += {'cublasLt': file}
      library_folders += fs.parent(file)
    endif
  endforeach
  # A wheel has only the versioned names.
  foreach name : ['cudart', 'cublasLt', 'nvrtc']
    foreach file : [f'lib64/lib@name@.so', f'lib/lib@name@.so', f'lib/lib@name@.so.13']
      if name not in libraries and fs.exists(toolkit / file)
        libraries += {name: toolkit / file}
      endif
    endforeach
    assert(name in libraries, f'@toolkit@ has no lib@name@; name a whole toolkit with -Dcuda=FOLDER')
  endforeach
  if fs.parent(libraries['cudart']) not in library_folders
    library_folders += fs.parent(libraries['cudart'])
  endif
  cuda = declare_dependency(
    compile_args: ['-isystem' + toolkit / 'include', '-isystem' + toolkit / 'include/cccl'],
    # No symbol of libtorch_cuda is named: it registers its operations as it loads.
    link_args: [libraries['cudart'], libraries['cublasLt'],
      '-Wl,--push-state,--no-as-needed,@0@,--pop-state'.format(
      torch / 'lib/libtorch_cuda.so')],
    dependencies: [dependency('libtorch'), cpp.find_library('c10_cuda', dirs: torch / 'lib')],
  )
endif
