project('stagefs', 'c',
  version: '0.1.0',
  meson_version: '>= 0.61',
  default_options: ['c_std=gnu11', 'warning_level=2', 'buildtype=debugoptimized'])

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE', '-D_FILE_OFFSET_BITS=64', '-include', 'config.h',
  '-Wno-unused-parameter', '-Wno-missing-field-initializers', '-Wshadow', '-Wformat=2',
  '-Wmissing-prototypes', '-Wvla',
  language: 'c')

config = configuration_data()
config.set_quoted('STAGEFS_VERSION', meson.project_version())
config.set10('STAGEFS_CHECKS', get_option('checks'))

top = include_directories('.')
threads = dependency('threads')
dl = cc.find_library('dl', required: false)
jansson = dependency('jansson')
lmdb = dependency('lmdb')
fuse = dependency('fuse3', version: '>= 3.10')
config.set10('HAVE_PASSTHROUGH', fuse.version().version_compare('>= 3.17'))

# Each of these uses only those before it.
subdir('util')
subdir('cache')
subdir('rules')
subdir('origin')
subdir('stage')
subdir('fs')
subdir('daemon')
subdir('bench')
subdir('cli')

# A libfuse from conda or a module is not on the loader's path.
rpath = fuse.get_variable(pkgconfig: 'prefix') == '/usr' ? '' : fuse.get_variable(pkgconfig: 'libdir')
stagefs = executable('stagefs', cli_sources, dependencies: cli_deps, install: true,
  install_rpath: rpath)

# The program picks its behaviour by the name that it is run under.
foreach alias : ['stagefs-bash', 'stagefs-rm']
  custom_target(alias, output: alias, command: ['ln', '-sf', 'stagefs', '@OUTPUT@'],
    depends: stagefs, build_by_default: true)
  meson.add_install_script('sh', '-c', 'ln -sf stagefs "$MESON_INSTALL_DESTDIR_PREFIX/$0"',
    get_option('bindir') / alias)
endforeach

subdir('spank')
subdir('packaging')
subdir('tests')
subdir('fuzz')
configure_file(output: 'config.h', configuration: config)
