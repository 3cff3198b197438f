project('libtorch', 'cpp', meson_version: '>=1.3')

fs = import('fs')
root = get_option('libtorch')
foreach name : [fs.parent(fs.parent(meson.project_source_root())) / '.venv/bin/python', 'python3']
  if root == '' and find_program(name, required: false).found()
    root = run_command(name, 'find_torch.py', check: false).stdout().strip()
  endif
endforeach
if root == ''
  error('python3 has no torch. Activate an environment that has, run `python3 -m pip install torch`,',
    'or name a LibTorch with -Dlibtorch=FOLDER')
elif not fs.is_absolute(root) or not fs.exists(root / 'lib/libtorch_cpu.so')
  error('-Dlibtorch:', root, 'is not the absolute path of a folder with lib/libtorch_cpu.so')
endif

cpp = meson.get_compiler('cpp')
include_folders = [root / 'include', root / 'include/torch/csrc/api/include']
numbers = []
foreach part : ['MAJOR', 'MINOR', 'PATCH']
  numbers += cpp.get_define('TORCH_VERSION_' + part, prefix: '#include <torch/version.h>',
    args: ['-I' + include_folders[0], '-I' + include_folders[1]])
endforeach
version = '.'.join(numbers)
if version.version_compare('<2.11')
  error(root, 'is LibTorch', version + ', and 2.11 or later is needed')
endif

library_files = [root / 'lib/libtorch_cpu.so', root / 'lib/libc10.so']
# conda's LibTorch needs the libstdc++ beside it, which may be newer than the compiler's.
own_cpp_library = fs.exists(root / 'lib/libstdc++.so') ? [root / 'lib/libstdc++.so'] : []
library_files += own_cpp_library
meson.override_dependency('libtorch', declare_dependency(
  # Searched last, because the wheel bundles the headers of another fmt than the one we link.
  compile_args: ['-idirafter', root / 'include'],
  link_args: own_cpp_library,
  dependencies: [
    cpp.find_library('torch_cpu', dirs: root / 'lib'),
    cpp.find_library('c10', dirs: root / 'lib'),
  ],
  variables: {'root': root},
  version: version,
))
