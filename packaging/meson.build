# Everything goes below the prefix, so that an ordinary user can install it.
datadir = get_option('datadir')
helperdir = get_option('helperdir') != '' ? get_option('helperdir') : get_option('sbindir')
paths = {'bindir': get_option('prefix') / get_option('bindir')}

foreach name : ['mount.stagefs', 'umount.fuse.stagefs']
  configure_file(input: name + '.in', output: name, configuration: paths,
    install_dir: helperdir, install_mode: 'rwxr-xr-x')
endforeach
configure_file(input: 'stagefs@.service.in', output: 'stagefs@.service', configuration: paths,
  install_dir: 'lib/systemd/system')

install_data('completion.bash', rename: 'stagefs',
  install_dir: datadir / 'bash-completion/completions')
# Not into sysconfdir, where a second install would overwrite the site's own.
install_data('stagefs.conf', install_dir: datadir / 'stagefs')
install_subdir('../examples', install_dir: datadir / 'stagefs')

scdoc = find_program('scdoc', required: get_option('man'))
if scdoc.found()
  foreach page : ['stagefs.1', 'stagefs.conf.5', 'stagefs-manifest.5', 'stagefs-rules.5',
                  'mount.stagefs.8'] + (with_slurm ? ['spank_stagefs.8'] : [])
    custom_target(page, input: 'man' / page + '.scd', output: page, command: scdoc,
      feed: true, capture: true,
      install: true, install_dir: get_option('mandir') / 'man' + page.split('.')[-1])
  endforeach
endif
