foreach name : ['gpipe', 'one_f_one_b', 'zero_bubble']
  shipped_plugins += shared_module(name, name + '.cpp', dependencies: shardwright_dep, kwargs: plugin_options)
endforeach
