foreach name : ['gpipe', 'one_f_one_b', 'zero_bubble']
  library = shared_module(name, name + '.cpp', dependencies: shardwright_dep, kwargs: plugin_options)
  shipped_plugins += library
  # Meson builds a target in the folder that defines it, and the host looks only in the one above.
  custom_target(
    name + '_shipped',
    input: library,
    output: name + '.shipped',
    command: ['sh', '-c', 'cp -f "$1" "$2/.." && touch "$3"', '-', '@INPUT@', '@OUTDIR@', '@OUTPUT@'],
    build_by_default: true,
  )
endforeach
