"""The model in PyTorch. Each file is the twin of the one of its name in models/, which explains the arithmetic."""
