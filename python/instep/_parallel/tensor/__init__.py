"""The tensor axis: plans, split layers and split sequences."""
