"""Which part of a tensor a replica holds, and the way between parts and the whole."""
