program_folder = get_option('prefix') / get_option('bindir')
module_folder = get_option('prefix') / get_option('libdir') / 'actorpp'
data_folder = get_option('prefix') / get_option('datadir') / 'actorpp'

venv = meson.project_source_root() / '.venv'
python = venv / 'bin/python'
if not fs.exists(python)
  # A wheel lies in ENVIRONMENT/lib/pythonX.Y/site-packages/.
  python = libtorch.get_variable('root').split('/lib/python')[0] / 'bin/python'
endif

folders = configuration_data()
foreach name, path : {
  'PROGRAM_FOLDER': program_folder,
  'MODULE_FOLDER': module_folder,
  'DATA_FOLDER': data_folder,
  'BUILD_FOLDER': meson.project_build_root(),
  'TOP_BUILD_FOLDER': meson.global_build_root(),
  # Our wheel names its own Python as it starts.
  'BUILD_PYTHON': fs.exists(python) and not is_wheel ? python : 'python3',
}
  folders.set_quoted('ACTORPP_' + name, path)
endforeach
configure_file(output: 'folders.hpp', configuration: folders)

runtime_sources += files('site.cpp')
