shipped_plugins += shared_module('hub', 'hub.cpp', dependencies: shardwright_dep, kwargs: builtin_options)
shipped_plugins += shared_module(
  'hub_volume',
  files('account.cpp', 'address.cpp', 'refusals.cpp', 'repository.cpp', 'volume.cpp'),
  dependencies: http_dep,
  kwargs: lazy_options,
)
