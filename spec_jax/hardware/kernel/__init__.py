"""The CPU kernel: C++ sources, their build on first use, and the backend that calls them."""
