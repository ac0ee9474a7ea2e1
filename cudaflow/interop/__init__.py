"""How other libraries' arrays, streams and graphs are recognised. Nothing here imports one."""
