if not get_option('sim_only')
  executable('kernel-bench', 'kernels.cpp', dependencies: actorpp_dep,
    cpp_args: '-ffp-contract=fast', build_by_default: false)
  executable('gpu-kernel-bench', 'gpu_kernels.cpp', dependencies: actorpp_dep,
    build_by_default: false)
  executable('overhead-bench', 'overhead.cpp', dependencies: actorpp_dep, build_by_default: false)
  executable('bubble-bench', 'bubble.cpp', dependencies: actorpp_dep, build_by_default: false)
  executable('module-schedule-bench', 'module_schedules.cpp',
    dependencies: [actorpp_dep, torch_nn_dep], build_by_default: false)
endif
