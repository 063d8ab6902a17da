"""The `instep` command: run, check and doctor."""
