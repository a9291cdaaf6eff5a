"""CPython as a host. `entry.emit_module` is the way in."""
