"""What every contender shares, whichever environment it runs in."""

GPTS = ("tiny", "small", "wide")
MODELS = (*GPTS, "distilgpt2", "resnet18")
STEPS_IN_A_ROUND = {"tiny": 30, "small": 2, "wide": 1, "distilgpt2": 1, "resnet18": 1}
FOR_A_GPU = ("large",)
STEPS_IN_A_ROUND_ON_A_GPU = 10

# AdamW's. All but the first are PyTorch's defaults.
RATE, BETAS, EPSILON, DECAY = 1e-4, (0.9, 0.999), 1e-8, 0.01
