daemon_sources += files('account.c', 'storage.c')
