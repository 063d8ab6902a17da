"""The data axis: averaged gradients, sharded state and whole-batch norms."""
