project('mpi', 'cpp', meson_version: '>=1.3')

fs = import('fs')
root = get_option('mpi')
mpich = dependency(root == '' ? 'mpich' : '', method: 'pkg-config', include_type: 'system',
  required: false)
if mpich.found()
  show_flags = [find_program('pkg-config'), '--cflags', '--libs', 'mpich']
else
  # Every MPI's compiler wrapper shows its flags; not every MPI has a pkg-config file.
  mpicc = find_program(root == '' ? 'mpicc' : root / 'bin/mpicc', required: false)
  if not mpicc.found()
    error('There is no mpicc. Install MPICH or Open MPI, or name the folder with bin/mpicc: -Dmpi=FOLDER')
  endif
  show_flags = [mpicc, '-show']
endif

definitions = ['MPICH_SKIP_MPICXX', 'OMPI_SKIP_MPICXX']
include_folders = []
library_folders = []
libraries = []
foreach flag : run_command(show_flags, check: true).stdout().replace('"', '').split()
  if flag.startswith('-I')
    include_folders += flag.substring(2)
  elif flag.startswith('-L')
    library_folders += flag.substring(2)
  elif flag.startswith('-l')
    # By its path, since with -L the folder's other libraries would hide the system's.
    library = flag
    foreach folder : library_folders
      foreach ending : ['.so', '.a']
        file = folder / 'lib' + flag.substring(2) + ending
        if library == flag and fs.exists(file)
          library = file
        endif
      endforeach
    endforeach
    libraries += library
  endif
endforeach

mpi_dep = mpich
if not mpich.found()
  compile_args = []
  foreach name : definitions
    compile_args += '-D' + name
  endforeach
  foreach folder : include_folders
    # A conda environment may hold the headers of another fmt than the one we link.
    compile_args += (fs.is_dir(folder / 'fmt') ? '-idirafter' : '-isystem') + folder
  endforeach
  link_args = libraries
  foreach folder : library_folders
    link_args += '-Wl,-rpath,' + folder
  endforeach
  mpi_dep = declare_dependency(compile_args: compile_args, link_args: link_args)
endif
