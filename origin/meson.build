origin_sources = files('compare.c', 'origin.c', 'traffic.c', 'xattrs.c')
origin_deps = [util, cache, rules]

subdir('dir')
subdir('remote')
subdir('inputs')
subdir('cached')
subdir('pieces')
subdir('pack')
subdir('rescue')
subdir('packed')
subdir('kinds')

origin = declare_dependency(
  link_with: static_library('origin', origin_sources, dependencies: origin_deps),
  dependencies: origin_deps)
