project('nccl', 'cpp', meson_version: '>=1.3')

# The NCCL that came with the torch wheel, since LibTorch loads that one anyway; else the system's.
fs = import('fs')
wheel = fs.parent(dependency('libtorch').get_variable('root')) / 'nvidia/nccl'
library_folders = []
if fs.exists(wheel / 'lib/libnccl.so.2')
  nccl = declare_dependency(
    compile_args: '-isystem' + wheel / 'include',
    link_args: wheel / 'lib/libnccl.so.2')
  library_folders += wheel / 'lib'
else
  nccl = declare_dependency(dependencies: meson.get_compiler('cpp').find_library('nccl'))
endif
meson.override_dependency('nccl', nccl)
