"""The probes that probes.py tries. Each `PROBES` is by the end of a patch's target."""
