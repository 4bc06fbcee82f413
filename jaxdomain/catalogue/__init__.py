"""All that ranking needs beside the weights. None of it needs JAX, so an export ranks in the same way."""
