config.set_quoted('STAGEFS_SYSCONFDIR', get_option('prefix') / get_option('sysconfdir'))

util_sources = files(
  'check.c',
  'descriptors.c',
  'digest.c',
  'file.c',
  'heap.c',
  'log.c',
  'map.c',
  'pool.c',
  'process.c',
  'setting.c',
  'site.c',
  'spool.c',
  'text.c',
  'trace.c',
  'units.c',
)
util_sources += files('lazy.c')
util_deps = [threads, dl, jansson]

archive = dependency('libarchive', required: get_option('archive'))
config.set10('HAVE_ARCHIVE', archive.found())
util_sources += files('tar.c')
util_deps += archive.partial_dependency(compile_args: true, includes: true)

util = declare_dependency(
  link_with: static_library('util', util_sources, include_directories: top, dependencies: util_deps),
  include_directories: top,
  dependencies: util_deps)
