if get_option('tests')
  test('custom-schedule', executable('custom-schedule', 'custom_schedule.cpp',
    dependencies: [actorpp_sim_dep, doctest_dep], override_options: ['optimization=0'],
    build_by_default: false))
endif
