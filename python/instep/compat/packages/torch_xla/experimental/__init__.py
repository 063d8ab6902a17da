def eager_mode(enable: bool) -> None:
    """Instep's programs give eager mode's results, and end by themselves, so there is one mode."""
