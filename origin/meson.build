origin_sources = files(
  'dir/dir.c',
  'dir/attrs.c',
  'dir/change.c',
  'dir/place.c',
  'dir/write.c',
  'null.c',
  'origin.c',
  'pack/unpack.c',
  'xattrs.c',
  'traffic.c',
)
origin_deps = [util]

subdir('inputs')
subdir('remote')

origin = declare_dependency(
  link_with: static_library('origin', origin_sources, dependencies: origin_deps),
  dependencies: origin_deps)
