"""One replica's world: its platform, its job, meshes, collectives and `torch.xla`."""
