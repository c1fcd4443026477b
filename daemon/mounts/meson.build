daemon_sources += files('device.c', 'table.c')
