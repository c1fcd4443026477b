origin_sources += files('inputs.c', 'manifest.c', 'row.c', 'source.c')
