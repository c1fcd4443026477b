origin_sources = files(
  'dir.c',
  'dir_attrs.c',
  'dir_change.c',
  'dir_place.c',
  'dir_write.c',
  'null.c',
  'origin.c',
  'traffic.c',
)
origin_deps = [util]

subdir('inputs')
subdir('remote')

origin = declare_dependency(
  link_with: static_library('origin', origin_sources, dependencies: origin_deps),
  dependencies: origin_deps)
