project('host', 'c', default_options: ['c_std=c99', 'warning_level=3', 'werror=true'])

executable('host', 'host.c', dependencies: dependency('shardwright'))
