cmocka = dependency('cmocka', required: get_option('tests'))

# Each name N stands for unit/test_N.c.
unit_tests = [
  'cache',
  'dir_access',
  'dir_origin',
  'log',
  'packing',
  'rules',
  'site',
  'tar',
  'text',
  'traffic',
  'units',
]
# The planner has one thread, and its random histories take minutes under ThreadSanitizer.
if get_option('b_sanitize') != 'thread'
  unit_tests += 'plan'
endif

if cmocka.found()
  foreach name : unit_tests
    test(name, executable('test_' + name, 'unit/test_' + name + '.c', dependencies: [fs, cmocka]),
      timeout: 120)
  endforeach
endif

executable('origin_driver', 'origin_driver.c', dependencies: origin)

# The tests compile these themselves; they are here for clang-tidy.
shared_module('lag', 'harness/lag.c', build_by_default: false)
shared_module('plain_times', 'harness/plain_times.c', build_by_default: false)

subdir('sim')
