cmocka = dependency('cmocka', required: get_option('tests'))

# Each name N stands for unit/test_N.c.
unit_tests = [
  'cache',
  'checks',
  'digest',
  'dir_access',
  'dir_origin',
  'input_cache',
  'log',
  'names',
  'packing',
  'rules',
  'site',
  'tar',
  'text',
  'traffic',
  'units',
  'wait',
  'xattrs',
]
# The planner has one thread, and its random histories take minutes under ThreadSanitizer.
if get_option('b_sanitize') != 'thread'
  unit_tests += 'plan'
endif

# These run a stage on unit/rig.h, which takes over the calls below.
rig_tests = ['barrier', 'complete', 'interrupted', 'refusal', 'schedule']
rig_wrapped = '''
  clock_gettime condition_wait getrandom pool_add pool_new sem_wait tar_close thread_start
'''.split()
rig_link_args = []
foreach name : rig_wrapped
  rig_link_args += '-Wl,--wrap=' + name
endforeach

if cmocka.found()
  foreach name : unit_tests
    test(name, executable('test_' + name, 'unit/test_' + name + '.c', dependencies: [fs, cmocka]),
      timeout: 120)
  endforeach
endif

if cmocka.found() and archive.found()
  rig = static_library('rig', 'unit/rig.c', 'unit/rig_calls.c', 'unit/scripted_origin.c',
    dependencies: [stage, cmocka])
  foreach name : rig_tests
    test(name, executable('test_' + name, 'unit/test_' + name + '.c', dependencies: [stage, cmocka],
      link_whole: rig, link_args: rig_link_args), timeout: 120)
  endforeach
  test('proportion', executable('test_proportion', 'unit/test_proportion.c',
    dependencies: [stage, cmocka], link_whole: rig,
    link_args: rig_link_args + '-Wl,--wrap=mdb_cursor_get,--wrap=map_get,--wrap=map_next,--wrap=strcmp'),
    timeout: 120)
endif

if cmocka.found() and archive.found()
  packs_rig = static_library('packs_rig', 'unit/packs_rig.c', dependencies: [origin, cmocka])
  foreach name : ['pack_merge', 'pack_view']
    test(name, executable('test_' + name, 'unit/test_' + name + '.c', dependencies: [origin, cmocka],
      link_with: packs_rig), timeout: 120)
  endforeach
endif

executable('origin_driver', 'origin_driver.c', dependencies: origin)

# The tests compile these themselves; they are here for clang-tidy.
shared_module('lag', 'harness/lag.c', build_by_default: false)
shared_module('opaque_acls', 'harness/opaque_acls.c', build_by_default: false)
shared_module('shifted_ctimes', 'harness/shifted_ctimes.c', build_by_default: false)
shared_module('plain_times', 'harness/plain_times.c', build_by_default: false)

subdir('sim')
shared_module('fs_type', 'harness/fs_type.c', build_by_default: false)
shared_module('seconds', 'harness/seconds.c', build_by_default: false)
