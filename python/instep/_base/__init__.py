"""What all the rest stands on: the extension, trees of tensors, and the user's line."""
