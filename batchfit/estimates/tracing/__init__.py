"""A CUDA device made of meta tensors, which have shapes and no values. It changes PyTorch for the whole process."""
