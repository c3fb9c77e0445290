"""From a source in the config to files, from files to units, and from a unit to its documents."""
