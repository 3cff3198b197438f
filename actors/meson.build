runtime_sources += files('job.cpp')
caf_version = meson.get_compiler('cpp').get_define('CAF_VERSION', prefix: '#include <caf/config.hpp>')
