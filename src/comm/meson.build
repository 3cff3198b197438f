runtime_sources += files('mpi_host.cpp', 'mpi_transport.cpp', 'packing.cpp')
