origin_sources += files('archive.c', 'claim.c', 'directory.c')
