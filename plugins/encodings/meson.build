foreach name : ['fp8', 'integer', 'mxfp4']
  shipped_plugins += shared_module(name, name + '.cpp', dependencies: shardwright_dep, kwargs: plugin_options)
endforeach
