# Slurm loads the plugin, and gives it the functions that it calls.
with_slurm = cc.has_header('slurm/spank.h', required: get_option('slurm'))
if with_slurm
  config.set_quoted('STAGEFS_PROGRAM', get_option('prefix') / get_option('bindir') / 'stagefs')
  plugin_dir = get_option('libdir') / 'stagefs'
  shared_module('spank_stagefs', 'client.c', 'program.c', 'prolog.c', 'task.c',
    name_prefix: '', include_directories: top,
    link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'exports',
    link_depends: 'exports',
    install: true, install_dir: plugin_dir)
  # Not into sysconfdir: that would turn it on, and overwrite the site's own.
  configure_file(input: 'plugstack.conf.in', output: 'stagefs.conf',
    configuration: {'plugindir': get_option('prefix') / plugin_dir},
    install_dir: get_option('datadir') / 'stagefs-slurm')
endif
