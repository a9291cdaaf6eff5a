"""The operators that torchvision writes in C++, for its detectors."""
