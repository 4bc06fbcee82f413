"""A saved model at work, in JAX, PyTorch or ONNX Runtime. Each is imported only for a model that needs it.

A `Request` is read and checked into a `Workload`. A `Product`, such as scores or embeddings, is then made of each of
its partitions by a `Predictor`. `Scorer` offers this to Python, and `files` to the command line.
"""
