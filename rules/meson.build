# Each name N stands for profiles/N.rules, which is built into the program and also installed.
profiles = ['parsl', 'snakemake', 'swift', 'swift-submit', 'batch', 'nextflow']

profile_rows = ''
foreach name : profiles
  path = 'profiles' / name + '.rules'
  text = import('fs').read(path).replace('\\', '\\\\').replace('"', '\\"').replace('\n', '\\n')
  profile_rows += '    {"' + name + '", "' + text + '"},\n'
  install_data(path, install_dir: get_option('datadir') / 'stagefs' / 'profiles')
endforeach

rules_sources = files('line.c', 'pattern.c', 'rules.c')
rules_sources += configure_file(input: 'profiles.c.in', output: 'profiles.c',
  configuration: {'ROWS': profile_rows, 'NAMES': ', '.join(profiles)})

rules = declare_dependency(
  link_with: static_library('rules', rules_sources, dependencies: util),
  dependencies: util)
