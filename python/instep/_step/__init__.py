"""Where a step ends, and how `torch.compile` shortens its recording."""
