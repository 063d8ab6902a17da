"""Every change that Instep makes to another package. `table.py` lists those to functions."""
