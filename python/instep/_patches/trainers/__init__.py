"""What lets Accelerate, and the Trainer that is built on it, take a parallel model."""
