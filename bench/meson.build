config.set('METER_FUSE_API', fuse.version().version_compare('>= 3.12') ? 312 : 35)

bench_sources = files(
  'advice.c',
  'census.c',
  'child.c',
  'meter.c',
  'nfs.c',
  'referee.c',
  'storm.c',
  'throttle.c',
  'trees.c',
  'trial.c',
  'trial_print.c',
)
bench_sources += custom_target('report_zip',
  input: ['embed.py', 'jobs.sh'] + files(
    'report/__init__.py',
    'report/inputs.py',
    'report/main.py',
    'report/page.py',
    'report/plots.py',
    'report/results.py',
    'report/stats.py',
    'report/tasks.py',
    'report/traces.py',
  ),
  output: 'report_zip.c',
  command: [find_program('python3'), '@INPUT@', '@OUTPUT@'])
bench_deps = [util, rules, daemon, fuse]

bench = declare_dependency(
  link_with: static_library('bench', bench_sources, dependencies: bench_deps),
  dependencies: bench_deps)

executable('storm', 'storm_main.c', dependencies: bench)

nfs_cmocka = dependency('cmocka', required: get_option('tests'))
if nfs_cmocka.found()
  test('nfs', executable('test_nfs', '../tests/unit/test_nfs.c', dependencies: [bench, nfs_cmocka]))
endif
